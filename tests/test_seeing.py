"""Classifiers and autoencoders, from the verbs."""

import json
import re
from pathlib import Path

import envs
import equinox as eqx
import jax
import numpy as np
import pytest
from conftest import contents, same_weights, save, see, shell, shell_json, stopping_at, stripes, train
from PIL import Image

import optomotor
from optomotor import BadInput
from optomotor.data.shapes import shapes

STRIPES = stripes(240)
TINY = {"layers": "conv(8), norm, max(2), mean(), dropout(0.1)", "batch_size": 32}


def write_folders(root="set", names=("across", "down"), count=60):
    images, labels = stripes(count)
    for i, (image, label) in enumerate(zip(images, labels, strict=True)):
        save(f"{root}/{names[label == 'down']}/{i}.png", image)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    return see(
        STRIPES[0], network="conv", hidden=[8], code=24, steps=600, out=tmp_path_factory.mktemp("runs") / "coder"
    )


def test_the_default_learns_the_built_in_shapes_and_names_new_files():
    run = shell_json("train", "shapes", "--epochs", 6)
    assert (run["algo"], run["metric"], run["epochs"]) == ("cnn", "accuracy", 6)
    assert min(run["per_class"].values()) > 0.9
    for i, drawing in enumerate(shapes().pictures[:5]):
        Image.fromarray(drawing[..., 0]).resize((56, 56)).convert("RGB").save(f"{i}.jpg")
    Path("broken.png").write_text("not a picture")
    done = shell("predict", run["run"], "4.jpg", "broken.png", "0.jpg", "absent.png", "--json")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line.get("label") or line["error"] for line in lines] == [
        *("triangle", "it is not an image", "circle", "there is no such file")
    ]
    assert (done.returncode, lines[0]["file"], lines[0]["probability"] > 0.5) == (2, "4.jpg", True)
    assert optomotor.load(run["run"]).predict(["1.jpg", Image.open("2.jpg")]) == ["cross", "square"]
    page = Path(run["run"], "report.html").read_text()
    assert all(title in page for title in ("Confusion", "worst mistakes", "filters", "Feature maps", "in each layer"))


def test_an_mlp_learns():
    assert see("shapes", "mlp", epochs=20, hidden=[128, 128]).score > 0.5


@pytest.mark.parametrize("rule", ["sanger", "oja"])
def test_pca_finds_the_eigenvectors_or_their_subspace(rule):
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(36, 36)))[0]
    images = (128 + (rng.normal(size=(3000, 36)) * 60 * 0.75 ** np.arange(36)) @ basis.T).clip(0, 255).astype(np.uint8)
    model = see(images, "pca", code=4, rule=rule, steps=1500, holdout=0).model
    cosines = model.components @ np.linalg.eigh(np.cov(images.T))[1][:, :-5:-1]
    assert (np.abs(np.diag(cosines)) if rule == "sanger" else np.linalg.svd(cosines)[1]) == pytest.approx(1, abs=0.01)
    assert np.abs(model.encode(images.reshape(-1, 6, 6)).mean(0)).max() < 1e-3


def test_a_denoising_autoencoder_restores_what_was_masked(coder):
    clean, model = stripes(50, seed=1)[0], coder.model
    masked = clean * (np.random.default_rng(0).random(clean.shape) < 0.5)
    assert (coder.algo, coder.metric, model.encode(clean[0]).shape) == ("autoencoder", "mse", (24,))
    assert coder.score < 0.5 * (clean / 255).var()
    assert np.square(model.reconstruct(masked) - clean.astype(float)).mean() < 0.6 * clean.var()
    assert "Reconstructions" in Path(coder, "report.html").read_text()


def test_tied_weights_are_stored_once_and_a_lower_error_meets_the_target():
    run = see(STRIPES[0], hidden=[], code=24, tied=True, noise=0, activation="linear", target=0.01, learning_rate=0.02)
    assert run.reached
    assert run.score < 0.015
    assert Path(run, "model.safetensors").stat().st_size < 1.3 * 4 * 144 * 24


def test_pretraining_on_unlabelled_images_beats_random_weights():
    """Each class is one pattern in one half of the image. The other half is noise, which few labels cannot tell."""
    rng, labels = np.random.default_rng(0), np.arange(2000) % 8
    patterns = (rng.random((8, 6, 12)) < 0.5)[labels] ^ (rng.random((2000, 6, 12)) < 0.2)
    task = np.concatenate([patterns, rng.random((2000, 6, 12)) < 0.5], 1), labels
    runs = [
        see(task, "sdae", hidden=[32] * 3, augment=0, pretrain=on, labels=16, steps=n)
        for on, n in ((True, 2400), (False, 600))
    ]
    assert [stage["stage"] for stage in runs[0].stages] == [
        *(f"layer {i}" for i in range(1, 4)),
        "top layer",
        "fine-tuning",
    ]
    assert all(0 < stage["accuracy"] <= 1 for stage in runs[0].stages)
    assert runs[0].unlabelled == runs[0].splits["train"] - 16
    assert runs[0].score > runs[1].score + 0.05


@pytest.mark.parametrize(
    ("algo", "settings", "stops"),
    [
        ("cnn", {**TINY, "augment": 1}, [15]),
        ("cnn", {**TINY, "target": 1, "learning_rate": 0, "steps": 600}, [300]),
        ("sdae", {"hidden": [16, 16]}, [5, 20, 27, 28, 35]),
        ("autoencoder", {"code": 4}, [15]),
        ("pca", {}, [15]),
    ],
)
def test_a_stopped_run_resumes_to_the_same_weights_in_every_stage(algo, settings, stops):
    whole = see(STRIPES, algo, **{"steps": 40, **settings})
    with stopping_at(stops[0]):
        see(STRIPES, algo, out="parts", **{"steps": 40, **settings})
    for step in stops[1:]:
        with stopping_at(step):
            optomotor.resume("parts", STRIPES, quiet=True)
    resumed = optomotor.resume("parts", STRIPES, quiet=True)
    assert stops[-1] <= resumed.resumed_at < resumed.steps == whole.steps
    assert (resumed.stages, resumed.score) == (whole.stages, whole.score)
    assert same_weights(whole, resumed)


def test_splits_are_remembered_when_the_folder_grows_or_moves():
    write_folders()
    run = see("set", epochs=3, **TINY)
    remembered = Path(run, "splits.json").read_text()
    write_folders("set", ("new", "newer"), 6)
    Path("set").rename("moved")
    with pytest.raises(BadInput, match="no longer at"):
        optomotor.eval(run)
    again = optomotor.eval(run, "moved")
    assert (again.score, again.images) == (run.score, run.splits["test"])
    assert optomotor.resume(run, "moved", epochs=6, quiet=True).steps == 2 * run.steps
    assert Path(run, "splits.json").read_text() == remembered
    Path("moved", json.loads(remembered)["train"][1]).unlink()
    with pytest.raises(BadInput, match="1 of the run's images are gone"):
        optomotor.resume(run, "moved", epochs=9)


def test_another_set_is_scored_by_class_name():
    run, (images, labels) = see(STRIPES, epochs=15, **TINY), stripes(40, seed=5)
    assert optomotor.eval(run, (images[1::2], np.char.upper(labels[1::2]))).per_class == {"down": 1.0}
    with pytest.raises(BadInput, match=r"no class 'dawn'\. Did you mean 'down'"):
        optomotor.eval(run, (images, ["dawn"] * 40))


def test_unreadable_images_are_named_and_names_stay_text():
    write_folders(names=("<b>a", "<script>"))
    Path("set/<b>a/<u>empty.png").touch()
    Path("set/<b>a/cut.png").write_bytes(Path("set/<b>a/0.png").read_bytes()[:90])
    run = see("set", steps=1, **TINY)
    assert [each["file"] for each in run.skipped] == ["<b>a/<u>empty.png", "<b>a/cut.png"]
    page = Path(run, "report.html").read_text()
    assert "&lt;u&gt;empty.png" in page
    assert not re.search("<(script>|u>|b>a)", page)


def test_holdout_0_trains_on_everything_and_has_no_score():
    run = see(STRIPES, steps=2, holdout=0, **TINY)
    assert (run.score, run.splits) == (None, {"train": 240, "validation": 0, "test": 0})
    assert "accuracy" in optomotor.report(run, see(STRIPES, steps=2, **TINY)).read_text()


@pytest.mark.parametrize(
    ("files", "arguments", "words"),
    [
        ([], {}, "holds no images"),
        (["cat/a.png", "cat/b.png"], {}, "only one class, 'cat'"),
        (["a/a.png", "b/b.png"], {}, "too few different images"),
        (["a/a.png", "b/b.png", *(f"b/{i}.empty.png" for i in range(5))], {}, "Too many images cannot be read.*empty"),
        (["a.png"], {"algo": "cnn"}, "no labels. These can: autoencoder, pca."),
        (["a/a.png", "b/b.png"], {"algo": "ppo"}, "These can: cnn, mlp, sdae, autoencoder, pca."),
        (["train/cat/a.png", "train/dog/b.png", "test/dogs/c.png"], {}, "'dogs' has .* Did you mean 'dog'"),
        (["a/a.png", "b/b.png"], {"target": 95}, "from 0 to 1"),
        (["a/a.png", "b/b.png"], {"steps": 5, "epochs": 5}, "not both"),
        (["a/a.png", "b/b.png"], {"encoder": "nowhere"}, "not a folder"),
        (["a/a.png", "b/b.png"], {"pretrained": "absent.safetensors"}, "no file absent"),
    ],
)
def test_a_bad_set_or_request_names_its_cause_and_leaves_nothing(files, arguments, words):
    Path("set").mkdir()
    for name, image in zip(files, STRIPES[0], strict=False):
        save(f"set/{name}", image)
    for empty in Path("set").rglob("*.empty.png"):
        empty.write_bytes(b"")
    before = contents(".")
    with pytest.raises(BadInput, match=words):
        see("set", **arguments)
    assert contents(".") == before


@pytest.mark.parametrize("finetune", ["none", "all"])
def test_an_encoder_under_a_classifier_is_frozen_or_tuned(coder, finetune):
    run = see(STRIPES, "mlp", encoder=coder, finetune=finetune, hidden=[64], epochs=40)
    lent, kept = coder.model.network.encoder, run.model.network.stack
    assert run.score > 0.8
    assert (lent.weights[1]["weight"] == kept.weights[1]["weight"]).all() == (finetune == "none")


@pytest.mark.parametrize(("algo", "finetune"), [("ppo", "none"), ("pqn", "all")])
def test_an_encoder_under_a_policy_is_frozen_or_tuned(coder, algo, finetune):
    run = train(envs.Stripes, algo, encoder=coder, finetune=finetune, steps=8192, hidden=[64], learning_rate=2e-3)
    policy, lent = run.model.policy, coder.model.network.encoder
    kept = policy.normaliser.frozen + policy.network.encoders[0].stack
    assert run.score > 0.75
    assert (lent.weights[1]["weight"] == kept.weights[1]["weight"]).all() == (finetune == "none")
    assert (lent.weights[0]["factor"] == kept.weights[0]["factor"]).all()
    assert optomotor.resume(run, envs.Stripes, steps=9216, quiet=True).resumed_at == 8192


def test_a_users_own_module_is_an_encoder_and_must_be_given_again():
    module = eqx.nn.Sequential([eqx.nn.Conv2d(1, 8, 3, key=jax.random.key(0)), eqx.nn.Lambda(jax.nn.relu)])
    run = see(STRIPES, encoder=module, epochs=40, learning_rate=0.02)
    assert run.score > 0.8
    assert optomotor.load(run, encoder=module).predict(STRIPES[0][1]) == "down"
    with pytest.raises(BadInput, match="Pass it again"):
        optomotor.load(run)
