"""The report: one HTML page that needs nothing else, for one run or several compared."""

import base64
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from optomotor import registry, settings
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.reports import charts
from optomotor.reports.drawing import COLOURS, colour
from optomotor.reports.figures import Figures, RunRecord, render_template
from optomotor.tasks.kind import AnyKind
from optomotor.training.folder import RunFolder, damaged_if_unreadable, write_text

Group = list[RunRecord]
"""Runs that differ only by their seed."""


def write_sweep_report(path: Path, folder: RunFolder) -> None:
    """Its table has every trial, and its curves are those of the best few."""
    if (sweep := folder.read_result()) is None:
        raise BadInput(f"{folder.path} is a sweep that has not finished. Carry on with: optomotor resume {folder.path}")
    with damaged_if_unreadable(folder.result):
        kind = registry.get_kind(RunFolder(folder.path / "trials" / Path(sweep["best_run"]).name).read_config().kind)
        sign = 1 if kind.lower_is_better else -1
        finished = [trial for trial in sweep["trials"] if trial["runs"]]
        finished.sort(key=lambda trial: (trial["validation"] is None, sign * (trial["validation"] or 0)))
        names = [name for trial in finished[: len(COLOURS)] for name in trial["runs"]]
        shown = [RunFolder(folder.path / "trials" / Path(name).name) for name in names]
        write_report(path, shown, sweep=sweep, intervals=charts.plot_trial_intervals(sweep["trials"], sweep["metric"]))


def write_report(path: Path, folders: Sequence[RunFolder], **more: object) -> None:
    runs = [RunRecord.read(folder) for folder in folders]
    by_task: dict[tuple[str, str], dict[str, Group]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        by_task[str(run.config.task), str(run.config.kind)][json.dumps(_choices(run), sort_keys=True)].append(run)
    sections = [_section(task, registry.get_kind(kind), [*groups.values()]) for (task, kind), groups in by_task.items()]
    only = runs[0] if len(runs) == 1 and not more else None
    with damaged_if_unreadable(folders[0].path):
        figures = registry.get_kind(only.config.kind).figures(only) if only else Figures()
        values = {"sections": sections, "only": only, "figures": figures, "count": len(runs), "read_clip": _read_clip}
        page = render_template(__package__, "report.html", **values, **more)
    write_text(path, page)


def render_summary(folder: RunFolder, result: Json) -> str:
    """Give a piece of HTML with the result's score and the run's learning curve."""
    run = RunRecord.read(folder)
    curve = charts.plot_learning_curves([[run.rows]], "steps", registry.get_kind(run.config.kind).metric)
    return render_template(__package__, "summary.html", result=result, curve=curve)


def _choices(run: RunRecord) -> dict[str, str]:
    """Give everything that the run was asked, but for the task and the seed."""
    config = run.config
    asked = {**settings.values_of(config), **config.settings, **{f"env.{k}": v for k, v in config.env.items()}}
    return {
        name: _as_text(value) for name, value in asked.items() if name not in ("task", "kind", "seed", "tensorboard")
    }


def _read_clip(run: RunRecord) -> str | None:
    clip = run.folder.clip
    # A link in someone else's run folder could put any of our files into the page.
    return base64.b64encode(clip.read_bytes()).decode() if clip.is_file() and not clip.is_symlink() else None


def _section(task: str, kind: AnyKind, groups: list[Group]) -> Json:
    choices = [_choices(group[0]) for group in groups]
    names = dict.fromkeys(name for each in choices for name in each)
    curves = [[run.rows for run in group] for group in groups]
    returns = [[run.result["returns"] for run in group if run.result and run.result["returns"]] for group in groups]
    is_one_point = len(groups) == len(groups[0]) == 1 and [row["steps"] for row in groups[0][0].rows] == [1]
    axes = () if is_one_point else ("steps", "seconds")  # A model that was fitted outright has no curve.
    return {
        "task": task,
        "kind": kind,
        "metric": kind.metric,
        "groups": [_group(index, group, groups) for index, group in enumerate(groups)],
        "settings": [(name, [each.get(name, "") for each in choices]) for name in names],
        "curves": {x: charts.plot_learning_curves(curves, x, kind.metric) for x in axes},
        "spread": charts.plot_returns(returns, kind.metric) if any(returns) else None,
    }


def _group(index: int, runs: Group, groups: list[Group]) -> Json:
    choices, algo = _choices(runs[0]), runs[0].config.algo
    rivals = [_choices(group[0]) for group in groups if group[0].config.algo == algo]
    differing = [f"{name}={value}" for name, value in choices.items() if any(r.get(name) != value for r in rivals)]
    scores = [run.result["score"] for run in runs if run.result and run.result["score"] is not None]
    return {
        "label": " ".join([str(algo), *differing]),
        "colour": colour(index),
        "runs": runs,
        "median": float(np.median(scores)) if scores else None,
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
