"""No image that a run or its encoder has seen is scored, whatever it is called and however it was saved."""

import io
import json
import shutil
from pathlib import Path

import drives
import numpy as np
import pytest
from conftest import same_weights, save, see, stopping_at, stripes
from PIL import Image

import optomotor
from optomotor import BadInput
from optomotor.data.copies import group_near_duplicates
from optomotor.data.fingerprints import NO_MATCH, Fingerprints, compute_thumbnails

RELEASED = Path(__file__).with_name("released") / "0.3.0"
MLP = {"hidden": [16], "steps": 10}
PCA = {"code": 4, "steps": 5}


def scene(seed, side=28):
    blots = np.random.default_rng(seed).integers(256, size=(6, 6), dtype=np.uint8)
    return np.asarray(Image.fromarray(blots).resize((side, side), Image.Resampling.BICUBIC))


def scenes(folder, numbers, suffix="png"):
    for number in numbers:
        save(f"{folder}/{'ab'[number % 2]}/{number}.{suffix}", scene(number))


def names(run, *splits):
    return {name for split in splits for name in json.loads(Path(run, "splits.json").read_text())[split]}


def rename_all(folder, suffix):
    for number, file in enumerate(sorted(Path(folder).glob("*/*"), reverse=True)):
        Image.open(file).save(file.with_name(f"IMG_{number}.{suffix}"))
        file.unlink()


def test_nothing_that_an_encoder_or_its_own_encoder_saw_is_scored():
    scenes("set", range(120))
    first = see("set", "pca", **PCA)
    second = see("set", "mlp", encoder=first, seed=1, **MLP)
    assert names(second, "test") <= names(first, "test")
    assert not names(second, "validation") & names(first, "train")
    assert second.images >= 16

    scenes("other", range(200, 260))
    third = see("other", "mlp", encoder=second.path / "model.safetensors", **MLP)
    assert optomotor.eval(third, "set").images == len(names(first, "test") - names(second, "train", "validation"))


def test_an_encoder_that_saw_everything_or_lost_its_record_gives_no_score():
    scenes("set", range(40))
    everything = see("set", "pca", holdout=0, **PCA)
    with pytest.raises(BadInput, match="encoder has seen every image"):
        see("set", "mlp", encoder=everything, **MLP)
    shutil.copy(everything.path / "model.safetensors", "alone.safetensors")
    with pytest.raises(BadInput, match="images that it learnt from are unknown"):
        see("set", "mlp", encoder="alone.safetensors", **MLP)
    assert see("set", "mlp", encoder="alone.safetensors", holdout=0, **MLP).score is None


def test_an_encoder_that_saw_a_drives_test_stretch_gives_no_score():
    encoder = see(drives.recording()[0], "pca", **PCA)
    with pytest.raises(BadInput, match="encoder has learnt from the blocks"):
        see(drives.own(), encoder=encoder)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_eval_and_resume_know_renamed_and_resaved_images(suffix):
    scenes("set", range(100))
    unbroken = see("set", "mlp", **MLP)
    with stopping_at(3):
        see("set", "mlp", out="run", **MLP)
    rename_all("set", suffix)
    again = optomotor.eval(unbroken)
    assert (again.images, "added" in again) == (unbroken.images, False)
    resumed = optomotor.resume("run", quiet=True)
    assert resumed.splits == unbroken.splits
    assert resumed.exact == same_weights("run", unbroken) == (suffix == "png")


def test_files_that_swapped_names_are_not_taken_for_each_other():
    scenes("set", range(60))
    run = see("set", "pca", **PCA)
    held = min(names(run, "test"))
    learnt = min(name for name in names(run, "train") if name[0] == held[0])
    first, second = Path("set", held), Path("set", learnt)
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes()), second.write_bytes(contents)
    assert optomotor.eval(run).score == pytest.approx(run.score, rel=1e-6)


def test_another_set_is_scored_without_the_images_that_were_learnt():
    scenes("set", range(60))
    run = see("set", "mlp", **MLP)
    learnt = sorted(int(Path(name).stem) for name in names(run, "train"))
    scenes("other", [*learnt[:5], *range(100, 120)], "jpg")
    scored = optomotor.eval(run, "other")
    assert (scored.images, scored.seen_in_training) == (20, 5)
    scenes("learnt", learnt[:9])
    with pytest.raises(BadInput, match="has learnt from all of these"):
        optomotor.eval(run, "learnt")


def test_a_class_that_was_added_is_named(capfd):
    scenes("set", range(40))
    run = see("set", "mlp", **MLP)
    for number in range(5):
        save(f"set/zebra/{number}.png", scene(50 + number))
    for result in (optomotor.eval(run), optomotor.resume(run, steps=12)):
        assert (result.images, result.added, result.added_classes) == (run.images, 5, 1)
    assert "zebra" in capfd.readouterr().err
    assert "zebra" in (run.path / "report.html").read_text()


def test_a_run_from_before_fingerprints_lends_and_scores_without_a_leak():
    for number, (image, label) in enumerate(zip(*stripes(80), strict=True)):
        save(f"photos/{label}/{number}.png", image)
    old = shutil.copytree(RELEASED / "autoencoder", "old")
    assert names(see("photos", "mlp", encoder=old, seed=5, **MLP), "test") <= names(old, "test")
    shutil.copytree("photos", "copy")
    rename_all("copy", "png")
    assert optomotor.eval(old, "copy").images == len(names(old, "test"))
    rename_all("photos", "jpg")
    with pytest.raises(BadInput, match="not known which of these images"):
        optomotor.eval(old)


def test_training_copies_of_the_users_test_images_are_left_out_and_counted(capfd):
    scenes("set/train", range(100))
    scenes("set/test", range(20))
    scenes("set/test", range(20, 30), "jpg")
    run = optomotor.train("set", "mlp", **MLP)
    assert (run.copies, run.splits["test"], run.splits["train"] + run.splits["validation"]) == (30, 30, 70)
    assert run.data["splits"]["test"] == {"images": 30, "classes": {"a": 15, "b": 15}}
    for said in (capfd.readouterr().err, (run.path / "report.html").read_text()):
        assert "copies of test images: 30" in said


def test_a_small_object_that_moved_before_a_fixed_camera_makes_no_copy():
    images = np.stack([scene(0, 96)] * 40)
    for number, image in enumerate(images):
        image[4 + 2 * number : 9 + 2 * number, 40:45] ^= 128
    labels = np.arange(40) % 2
    assert "copies" not in see(((images[:30], labels[:30]), (images[30:], labels[30:])), "pca", size=96, **PCA)


@pytest.mark.parametrize("others", [0, 8])
def test_a_large_burst_in_a_small_class_stays_together_and_so_do_the_other_twins(others):
    rng = np.random.default_rng(0)
    origins = np.r_[np.repeat(np.arange(100), 2), [100] * 12, 101 + np.arange(others)]
    store = np.stack([scene(origin) + rng.normal(0, 2, (28, 28)) for origin in origins]).clip(0, 255).astype(np.uint8)
    groups = group_near_duplicates(store[..., None], np.arange(len(store)), np.where(origins < 100, origins % 2, 2))
    assert all(len(set(groups[origins == origin])) == 1 for origin in origins)
    assert len(set(groups)) >= 95 + others


def test_fingerprints_match_resaved_images_and_no_others():
    def resaved(pixels):
        Image.fromarray(pixels).resize((96, 96)).save(file := io.BytesIO(), "jpeg", quality=60)
        return np.asarray(Image.open(file).resize((64, 64)))

    def thumbnails(images):
        return compute_thumbnails(np.stack(images)[..., None], np.arange(len(images)))

    known = Fingerprints(thumbnails([scene(i, 64) for i in range(600)]), np.zeros(600), (64, 64, 1), False)
    matches = known.match(thumbnails([resaved(scene(i, 64)) for i in range(300, 900)]))
    assert matches.tolist() == [*range(300, 600)] + [NO_MATCH] * 300
