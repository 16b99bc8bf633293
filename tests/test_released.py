"""Run folders that earlier releases wrote still open, whole. There is one for every kind of model."""

import shutil
from pathlib import Path

import pytest
from conftest import save, stripes

import optomotor
from optomotor.training.folder import RunFolder

RELEASED = Path(__file__).with_name("released")
RUNS = sorted(path.parent.relative_to(RELEASED).as_posix() for path in RELEASED.glob("*/*/config.toml"))


@pytest.fixture(autouse=True)
def photos(in_an_empty_folder):
    """The set that the runs on images were trained on."""
    for number, (image, label) in enumerate(zip(*stripes(80), strict=True)):
        save(f"photos/{label}/{number}.png", image)


def copied(name):
    return RunFolder(shutil.copytree(RELEASED / name, Path(name).name))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_folder_scores_the_same_resumes_and_reports(name):
    run = copied(name)
    result = run.read_result()
    again = optomotor.eval(run.path, episodes=result.get("episodes"), seed=result["seed"])
    assert again.score == pytest.approx(result["score"], rel=0.05)
    assert optomotor.resume(run.path, steps=result["steps"] + 10, quiet=True).resumed_at == result["steps"]
    assert "<svg" in optomotor.report(run.path).read_text()


def test_a_sweep_resumes_and_reports():
    sweep = copied("0.3.0/sweep")
    before = sweep.read_result()
    after = optomotor.resume(sweep.path, quiet=True)
    assert (after.score, after.best_run) == (before["score"], before["best_run"])
    assert "interquartile" in optomotor.report(sweep.path).read_text()
