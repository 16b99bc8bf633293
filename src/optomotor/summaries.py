"""The verbs' results in words, for the command line without `--json`."""

import json
import textwrap
from collections.abc import Iterator
from pathlib import Path

from optomotor import registry
from optomotor.jsontypes import Json
from optomotor.tasks.kind import AnyKind
from optomotor.training.progress import format_number, printable


def describe_prediction(kind: AnyKind, line: Json) -> str:
    place = f"{line['file']}, frame {line['frame']}" if "frame" in line else line["file"]
    answer = f"cannot be read: {line['error']}" if "error" in line else kind.describe_prediction(line)
    return printable(f"{place}: {answer}")


def describe_evaluation(result: Json) -> str:
    score = registry.get_kind(result["kind"]).describe_score(result)
    return printable("\n".join([score, *result.get("data", {}).get("notes", ())]))


def describe_export(path: Path, facts: Json) -> str:
    lines = [str(path)]
    if "quantised" in facts:
        lines.append(f"{facts['quantised']} in int8: {path.stat().st_size / 1e6:.1f} MB")
    if facts.get("score_after") is not None:
        before, after = (format_number(facts[key]) for key in ("score_before", "score_after"))
        lines.append(f"{facts['metric']} on the test images: {before} before, {after} after")
    lines += [facts[key] for key in ("note", "unsupported") if key in facts]
    return "\n".join(lines)


def _describe_sweep(sweep: Json) -> str:
    span = " (95% interval {} to {})".format(*map(format_number, sweep["interval"])) if sweep["interval"] else ""
    lines = [f"{sweep['metric']} {format_number(sweep['score'])}{span}, the interquartile mean of the test scores"]
    if sweep["settings"]:
        lines.append("chosen on validation: " + " ".join(f"{k}={v}" for k, v in sweep["settings"].items()))
    if failed := sum(trial["status"] == "failed" for trial in sweep["trials"]):
        lines.append(f"{failed} of the trials failed")
    return "\n".join([*lines, f"best run: {sweep['best']}"])


def describe_training(run: Json) -> str:
    score = _describe_sweep(run) if "trials" in run else registry.get_kind(run["kind"]).describe_score(run)
    lines = [score, f"{run['steps']:,} {'step' if run['steps'] == 1 else 'steps'} in {run['seconds']:.1f} s"]
    if "reached" in run:
        lines[1] += f"; target reached after {run['seconds_to_target']:.1f} s" if run["reached"] else "; target missed"
    if suspects := run.get("suspect_labels"):
        lines.append(f"training labels that look wrong: {len(suspects):,}, which the report shows")
    if "warning" in run:
        lines.append(run["warning"])
    return "\n".join([*lines, f"report: {Path(run['run'], 'report.html')}"])


def describe_catalogue(listed: Json) -> Iterator[str]:
    for title, prefix in (("tasks", "env."), ("algorithms", "")):
        if title not in listed:
            continue
        yield title.upper()
        for name, entry in listed[title].items():
            yield f"\n  {name}: {entry['about']}"
            yield from _setting_lines(entry["settings"], prefix)
        if title == "tasks" and "gymnasium" in listed:
            others = "Also images, a drive, gymnax:Id, my_module:Id-v0, my_file.py:Name, and Gymnasium's: "
            text = textwrap.fill(others + ", ".join(listed["gymnasium"]), 100, break_on_hyphens=False)
            yield "\n" + textwrap.indent(text, "  ")
        yield ""
    kinds = map(registry.get_kind, registry.KINDS if "gymnasium" in listed else ())
    headings = {key: heading for kind in kinds for key, heading in kind.listing().headings.items()}
    for key, heading in headings.items():
        yield from (f"{heading}\n", *_setting_lines(listed[key], ""), "")
    yield "Change one with --set KEY=VALUE. 'auto' follows from the task."


def _setting_lines(described: list[Json], prefix: str) -> Iterator[str]:
    for each in described:
        default = "auto" if each["default"] is None else json.dumps(each["default"]).strip('"')
        options = f" ({each['takes']})" if each["takes"].startswith("one of") else ""
        yield f"    {prefix + each['name']:<24}{default:<11} {each['help']}{options}"
