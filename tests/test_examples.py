"""Each experiment runs through to its plot. Their findings need the full budgets, and are in the docs."""

import runpy
import sys
from pathlib import Path

import pytest
from PIL import Image

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize("script", sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "lab"))
def test_an_experiment_runs(script, monkeypatch):
    monkeypatch.setenv("QUICK", "1")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(str(EXAMPLES / f"{script}.py"))
    assert Image.open(f"{script}.png").getcolors(100) is None
    assert f"examples/{script}.py" in (EXAMPLES.parent / "docs" / "experiments.md").read_text("utf-8")
