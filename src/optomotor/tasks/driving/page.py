"""A driver's part of the report."""

import math

from optomotor.jsontypes import Json
from optomotor.reports import charts
from optomotor.reports.figures import Chart, Figures, RunRecord, Stat, render_template
from optomotor.training.folder import read_json
from optomotor.training.progress import format_number, format_standard_error

CAUTION = "A policy from this simulator is not safe to drive a real vehicle."


def make_figures(run: RunRecord) -> Figures:
    exhibits = read_json(run.folder.exhibits) or {}
    if "loss" in run.logged:
        shown = [Chart("Training loss", charts.plot_log_scale(run.rows, ["loss"], "loss"))]
    else:
        curve = charts.plot_learning_curves([[[{**row, "check": math.nan} for row in run.rows]]], "steps", "return")
        shown = [Chart("Steps survived in training", curve, "Training explores, starts astray and narrows the lane.")]
    if "map" in exhibits:
        caption = "From all the passes, mirrored ones too. Each block runs from left to right."
        shown.append(Chart("Where the interventions were", charts.plot_route(**exhibits["map"]), caption))
    details = render_template(__package__, "galleries.html", galleries=exhibits.get("galleries", ()))
    if not run.result:
        return Figures(charts=shown, details=details)
    return Figures(_stats(run.result), _notes(run.result), CAUTION, shown, details)


def _stats(result: Json) -> list[Stat]:
    trained = result["trained"]
    if result["score"] is None:
        scored, score = trained, "none"
        where = "Nothing was held out, so the other figures are from the training blocks."
    else:
        scored, score = result, format_number(result["score"])
        error = f"± {format_standard_error(result['standard_error'])} " if "standard_error" in result else ""
        road = ", on laps of the training track" if result.get("road") == "laps" else ""
        where = f"{error}over {result['km']:.1f} km ({result['stretch']}{road})"
    recovery, correlation = scored["recovery"], scored["correlation"]
    from_heading = f"{recovery['from_heading']:.0%} from ±{recovery['heading_degrees']:.1f}°"
    length = format_number(result["metres"]["training"])
    return [
        Stat("Interventions a km", score, where),
        *([Stat("Steering straight", format_number(scored["straight"]))] if "straight" in scored else []),
        Stat("On the training blocks", format_number(trained["score"]), f"{length} m long"),
        Stat("Mean offset", f"{scored['mean_offset_m']:.2f} m"),
        Stat(f"Recovery from ±{recovery['offset_m']:.2g} m", f"{recovery['from_offset']:.0%}", from_heading),
        Stat("Correlation with the human", "none" if correlation is None else f"{correlation:.2f}"),
        Stat("Change of curvature a metre", f"{scored['curvature_change_per_m']:.2g}"),
    ]


def _notes(result: Json) -> list[str]:
    window, limits = result["window"], result["limits"]
    notes = [
        f"The window is {window['width_degrees']}° wide and begins {window['nearest_m']} m ahead. The recording fills "
        f"it up to {limits['offset_m']} m or {limits['heading_degrees']}° from the human's pose. An intervention is "
        f"counted where the car is over {limits['lane_m']} m off the path, or looks out of the recorded frame."
    ]
    for drive, assumed in result["assumed"].items():
        values = ", ".join(f"{name} = {value}" for name, value in assumed.items())
        notes.append(f"Not given for {drive}, and so assumed or estimated: {values}.")
    if delay := result.get("delay"):
        notes.append(f"In the score, the wheels follow the steering {delay:g} s late.")
    return [*notes, *result.get("data", {}).get("notes", ())]
