"""Classifiers on a pretrained backbone, --init, and what `predict` offers for daily use."""

import csv
import dataclasses
import functools
import http.server
import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import DINO, noise, same_weights, save, see, stopping_at, stripes

import optomotor
from optomotor import BadInput
from optomotor.algorithms import backbone_choice, kernel_head, transfer
from optomotor.algorithms.calibration import calibration_error, fit_logit_scale, softmax
from optomotor.algorithms.stages import TaskInfo
from optomotor.data import live
from optomotor.data.discovery import find_images
from optomotor.nets.backbones import sources
from optomotor.nets.runtime import Speed
from optomotor.reports.video import video_writer

STRIPES = stripes(240, side=16)
COLOURS = {"red": (200, 40, 40), "green": (40, 200, 40), "=blue": (40, 40, 200)}
QUICK = {"pretrained": DINO, "size": 16}


def write_colours(root, names, numbers):
    for name in names:
        for number in numbers:
            speckles = noise([number, len(name), ord(name[0])], 4).repeat(4, 0).repeat(4, 1)
            save(f"{root}/{name}/{number}.png", (0.5 * speckles + 0.5 * np.array(COLOURS[name])).astype(np.uint8))


def fit(features, labels, classes):
    blank = kernel_head.make_blank_head(features.shape[1:], len(labels), classes)
    nothing = kernel_head.Labelled(features[:0], labels[:0])
    return kernel_head.fit_kernel_head(blank, kernel_head.Labelled(features, labels), nothing)


def splits_of(run):
    return json.loads(Path(run, "splits.json").read_text())


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    write_colours(folder / "set", COLOURS, range(40))
    (folder / "set/red/0.png").rename(folder / "set/green/wrong.png")
    return see(folder / "set", out=folder / "run", seed=1, **QUICK)


def test_the_kernel_head_learns_a_class_with_two_looks():
    """Each class lies on both sides of the origin, where no linear head could follow it."""
    rng, labels = np.random.default_rng(0), np.arange(400) % 2
    features = rng.normal(size=(2, 20))[labels] * rng.choice([-1, 1], (400, 1)) + 0.3 * rng.normal(size=(400, 20))
    head, _ = fit(features[:100].astype("f"), labels[:100], 2)
    assert np.mean(np.argmax(head(features[100:]), 1) == labels[100:]) > 0.97


def test_with_few_centres_the_hardest_images_are_among_them():
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    features = rng.normal(size=(2, 20))[labels] + 0.3 * rng.normal(size=(300, 20))
    features[[0, 2]] = features[1] + 3 * np.eye(20)[0] + 0.1 * rng.normal(size=(2, 20))  # A rare look of class 0.
    train, nothing = (kernel_head.Labelled(features[:count].astype("f"), labels[:count]) for count in (300, 0))
    head, _ = kernel_head.fit_kernel_head(kernel_head.make_blank_head((20,), 20, 2), train, nothing)
    assert np.argmax(head(features[[0, 2]]), 1).tolist() == [0, 0]


def test_leave_one_out_scores_are_those_of_a_fit_without_the_image(monkeypatch):
    monkeypatch.setattr(kernel_head, "PENALTIES", (0.3,))
    points, labels = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 3
    kernel = np.exp(-np.square(points[:, None] - points).sum(2) / 2).astype("f")
    _, left_out = kernel_head._solve_ridge(kernel.copy(), kernel, labels, 3)
    alpha = np.linalg.solve(kernel[1:, 1:] + 0.3 * np.eye(29), np.eye(3)[labels[1:]])
    assert left_out[0] == pytest.approx(kernel[0, 1:] @ alpha, abs=5e-3)


def test_the_kernel_head_takes_a_thousand_classes_of_two_images():
    rng, labels = np.random.default_rng(0), np.arange(3000) % 1000
    features = (rng.normal(size=(1000, 32))[labels] + 0.3 * rng.normal(size=(3000, 32))).astype("f")
    head, _ = fit(features[:2000], labels[:2000], 1000)
    assert np.mean(np.argmax(head(features[2000:]), 1) == labels[2000:]) > 0.95


@pytest.mark.parametrize("temperature", [0.3, 5])
def test_calibration_finds_the_temperature_that_made_the_labels(temperature):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(5000, 4))
    labels = np.argmax(logits + rng.gumbel(size=logits.shape), 1)
    factor, _ = fit_logit_scale(temperature * logits, labels)
    assert factor == pytest.approx(1 / temperature, rel=0.06)
    assert calibration_error(softmax(logits), labels) < 0.03 < calibration_error(softmax(temperature * logits), labels)


def test_the_default_fits_the_head_alone_and_finds_the_wrong_label(colours):
    assert (colours.steps, colours.score, colours.stages[0]["stage"]) == (1, 1, "top layer")
    assert colours.precision == colours.recall == dict.fromkeys(sorted(COLOURS), 1.0)
    assert [(each["file"], each["likely"]) for each in colours.suspect_labels] == [("green/wrong.png", "red")]
    page = Path(colours, "report.html").read_text()
    assert all(title in page for title in ("Labels that look wrong", "Precision", "Feature maps"))


def test_five_images_a_class_are_enough():
    write_colours("set", COLOURS, range(5))
    run = see("set", **QUICK)
    assert (run.splits["test"], run.score) == (3, 1)


def test_tuning_that_does_harm_is_not_kept():
    head = see(STRIPES, **QUICK)
    wrecked = see(STRIPES, steps=6, learning_rate=1, **QUICK)
    assert [stage["stage"] for stage in wrecked.stages] == ["top layer", "fine-tuning"]
    assert wrecked.model_steps == 1
    assert same_weights(head, wrecked)


def test_tuning_that_clearly_helps_is_kept_and_resumes_without_the_backbones_file(monkeypatch):
    fit_kernel_head = transfer.fit_kernel_head
    monkeypatch.setattr(transfer, "fit_kernel_head", lambda blank, *rest: (blank, fit_kernel_head(blank, *rest)[1]))
    write_colours("set", COLOURS, range(40))
    settings = {"pretrained": shutil.copytree(DINO, "weights"), "size": 16, "steps": 12}
    whole = see("set", **settings)
    assert whole.model_steps > 1
    assert whole.score > 0.8
    with stopping_at(1):
        see("set", out="parts", **settings)
    shutil.rmtree("weights")
    with stopping_at(9):
        optomotor.resume("parts", quiet=True)
    assert same_weights(whole, optomotor.resume("parts", quiet=True))


def test_a_budget_in_minutes_ends_when_tuning_has_had_its_chance():
    run = see(STRIPES, minutes=30, **QUICK)
    assert 1 < run.steps <= 1 + transfer.MOST_TUNING_EPOCHS * 11


def test_images_of_mixed_shapes_keep_them():
    """Once stretched to one size, a wide blank picture and a tall one would be the same."""
    rng = np.random.default_rng(0)
    for number in range(60):
        size = (16, 40) if number % 2 else (40, 16)
        save(f"set/{'wide' if number % 2 else 'tall'}/{number}.png", rng.integers(60, size=(*size, 3), dtype=np.uint8))
    run = see("set", **QUICK)
    assert run.score == optomotor.eval(run).score == 1
    assert run.model.predict([np.zeros((9, 30, 3), np.uint8), np.zeros((30, 9, 3), np.uint8)]) == ["wide", "tall"]


@pytest.mark.parametrize(
    ("count", "minutes", "source"),
    [
        (100, None, sources.DINOV2_SMALL),
        (20_000, None, sources.DINOV2_SMALL),
        (1_000_000, None, sources.MOBILENET),
        (2000, 0.15, sources.MOBILENET),
        (2000, 1, sources.DINOV2_SMALL),
        (2000, 20, sources.DINOV2_BASE),
    ],
)
def test_the_backbone_follows_from_the_images_and_the_time(count, minutes, source, monkeypatch):
    monkeypatch.setattr(backbone_choice, "measure_speed", lambda: Speed(7e10, 1.3e11))
    found = find_images((np.zeros((2, 128, 128, 3), np.uint8), [0, 1]))
    found = dataclasses.replace(found, names=[""] * count, pictures=[found.pictures[0]] * count)
    task = TaskInfo(found, count, False, None, None, None, minutes, None, False, None, None, None)
    assert backbone_choice.choose_backbone(task) == source


@pytest.mark.parametrize("settings", [QUICK, {"layers": "conv(8), mean()", "epochs": 10}])
def test_init_adds_images_and_a_class_and_keeps_the_old_splits(settings):
    write_colours("set", ["red", "green"], range(30))
    first = see("set", **settings)
    write_colours("set", COLOURS, range(50))
    second = see("set", init=first, seed=7)
    old, new = splits_of(first), splits_of(second)
    assert all(set(old[split]) < set(new[split]) for split in ("train", "validation", "test"))
    assert second.model.classes == ("=blue", "green", "red")
    assert second.score > 0.9
    assert second.model.network.frame == first.model.network.frame


def test_init_holds_out_an_old_test_image_that_is_now_in_a_training_folder():
    write_colours("set", ["red", "green"], range(20))
    first = see("set", **QUICK)
    shutil.copytree("set", "split/train")
    write_colours("split/test", ["red", "green"], range(30, 35))
    assert {f"train/{name}" for name in splits_of(first)["test"]} < set(splits_of(see("split", init=first))["test"])


def test_init_refuses_what_it_cannot_continue(colours, pole):
    write_colours("set", ["red", "green"], range(5))
    with pytest.raises(BadInput, match="knows the class '=blue', and would forget it"):
        see("set", init=colours)
    with pytest.raises(BadInput, match="is a run on an environment"):
        see("set", init=pole)
    with pytest.raises(BadInput, match="not both"):
        see("set", init=colours, encoder=colours)


def test_a_table_has_the_top_classes_and_no_formula(colours):
    write_colours("new", ["=blue"], [99])
    good, _ = optomotor.predict(colours, "new", "absent.png", csv="table.csv", top=2)
    assert good["top"][0] == {"label": "=blue", "probability": good["probability"]}
    assert good["top"][1]["probability"] < good["probability"]
    first, second = csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines())
    assert (first["label"], float(first["probability_2"])) == ("'=blue", good["top"][1]["probability"])
    assert (second["file"], second["label"], second["error"]) == ("absent.png", "", "there is no such file")
    Path("labels.csv").write_text("image,class\n")
    with pytest.raises(BadInput, match="other than predictions"):
        optomotor.predict(colours, "new", csv="labels.csv")


@pytest.fixture
def server():
    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/camera"):
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            jpeg = Path("frame.jpg").read_bytes()
            try:
                while True:
                    self.wfile.write(b"--frame\r\nContent-Type: image/jpeg\r\n\r\n" + jpeg + b"\r\n")
                    time.sleep(0.002)
            except OSError:
                return None

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=".")) as served:
        threading.Thread(target=served.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{served.server_port}"
        served.shutdown()


def test_an_endless_stream_is_answered_live_and_its_password_is_not_shown(colours, server):
    save("frame.jpg", np.full((32, 32, 3), COLOURS["green"], np.uint8))
    lines = optomotor.predictions(colours, f"http://me:secret@{server}/camera?token=secret", csv="table.csv")
    seen = [time.sleep(0.05) or next(lines) for _ in range(12)]
    lines.close()
    assert {(line["file"], line["label"]) for line in seen} == {(f"http://{server}/camera", "green")}
    assert seen[-1]["frame"] > 20  # Frames that came while it was busy were dropped.
    table = Path("table.csv").read_text()
    assert len(table.splitlines()) == 13
    assert "secret" not in table


def test_a_recording_on_a_server_loses_no_frame(colours, server):
    with video_writer(Path("clip.mp4"), 10) as add:
        for _ in range(3 * live.BACKLOG_FRAMES):
            add(np.full((32, 32, 3), COLOURS["red"], np.uint8))
    lines = optomotor.predict(colours, f"http://{server}/clip.mp4", f"http://{server}/absent.mp4")
    assert [line["frame"] for line in lines[:-1]] == list(range(3 * live.BACKLOG_FRAMES))
    assert "404" in lines[-1]["error"]
