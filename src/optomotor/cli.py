"""The command line: arguments in, one of the verbs in `api`, and text or JSON out."""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import platform
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import optomotor
from optomotor.errors import Interrupted, OptomotorError
from optomotor.runs.progress import figure

app = typer.Typer(
    help="Train networks that see and act. Start with: optomotor train vacuum",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
NamedAgain = Annotated[str | None, typer.Argument(metavar="[TASK]", help="Needed when the task is your own code.")]
Steps = Annotated[float | None, _option("The budget, in steps of the world.", metavar="N")]
Minutes = Annotated[float | None, _option("The budget in minutes, scoring and report included.", metavar="M")]
Target = Annotated[float | None, _option("Stop once fresh episodes meet this score.", metavar="SCORE")]
Seed = Annotated[int | None, _option("Decides everything that is random.", metavar="N")]
Set = Annotated[list[str] | None, _option("A setting; env.KEY goes to the environment.", "--set", metavar="KEY=VALUE")]
Json = Annotated[bool, _option("Print JSON alone on standard output.", "--json")]
Quiet = Annotated[bool, _option("Show no progress.", "--quiet")]


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, _option("Print the version.", "--version")] = False) -> None:
    if version:
        print(optomotor.__version__)
        raise typer.Exit


@app.command()
def train(
    task: Annotated[
        str | None,
        typer.Argument(metavar="TASK", help="A built-in world, a Gymnasium id, gymnax:Id or my_file.py:Name."),
    ] = None,
    algo: Annotated[str | None, _option("The algorithm; ppo by default.", metavar="NAME")] = None,
    out: Annotated[Path | None, _option("The run folder; a new one under runs/ by default.", metavar="DIR")] = None,
    seed: Seed = None,
    steps: Steps = None,
    minutes: Minutes = None,
    target: Target = None,
    config: Annotated[Path | None, _option("A TOML file, such as a run's config.toml.", metavar="FILE")] = None,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Learn a task, and leave a run folder with a model and a report."""
    budget: dict[str, Any] = {
        "steps": steps,
        "minutes": minutes,
        "target": target,
        "started": optomotor.PROCESS_START,
    }
    with _verb():
        run = optomotor.train(
            task, algo, out=out, seed=seed, config=config, set=_parsed(assignments), quiet=quiet, **budget
        )
    print(json.dumps(run) if as_json else _trained(run))


@app.command()
def resume(
    run: RunFolder,
    task: NamedAgain = None,
    steps: Steps = None,
    minutes: Minutes = None,
    target: Target = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Carry on from a checkpoint. A budget given here is the new total."""
    budget: dict[str, Any] = {
        "steps": steps,
        "minutes": minutes,
        "target": target,
        "started": optomotor.PROCESS_START,
    }
    with _verb():
        result = optomotor.resume(run, task, quiet=quiet, **budget)
    print(json.dumps(result) if as_json else _trained(result))


@app.command("eval")
def evaluate(
    run: RunFolder,
    task: NamedAgain = None,
    episodes: Annotated[int, _option("How many to play; 100 by default.", metavar="N")] = 100,
    seed: Seed = None,
    stochastic: Annotated[bool, _option("Sample actions, as in training.", "--stochastic")] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Score a model on fresh episodes."""
    with _verb():
        result = optomotor.eval(
            run, task, episodes=episodes, seed=seed, deterministic=not stochastic, set=_parsed(assignments)
        )
    print(json.dumps(result) if as_json else _scored(result))


@app.command()
def watch(
    run: RunFolder,
    task: NamedAgain = None,
    out: Annotated[Path | None, _option("RUN/video.mp4 by default.", metavar="FILE")] = None,
    seed: Seed = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Make a video of the policy at work."""
    with _verb():
        path = optomotor.watch(run, task, out=out, seed=seed, set=_parsed(assignments))
    print(json.dumps({"video": str(path)}) if as_json else path)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, _option("RUN/report.html or comparison.html by default.", metavar="FILE")] = None,
    as_json: Json = False,
) -> None:
    """Write one run's page, or compare several."""
    with _verb():
        path = optomotor.report(*runs, out=out)
    print(json.dumps({"report": str(path)}) if as_json else path)


@app.command("list")
def catalogue(as_json: Json = False) -> None:
    """Show the tasks, the algorithms and their settings."""
    listed = optomotor.list()
    if as_json:
        print(json.dumps(listed))
        return
    for title, prefix in (("tasks", "env."), ("algorithms", "")):
        print(title.upper())
        for name, entry in listed[title].items():
            print(f"\n  {name}: {entry['about']}", *_setting_lines(entry["settings"], prefix), sep="\n")
        if prefix:
            others = "Also gymnax:Id, my_module:Id-v0, my_file.py:Name, and Gymnasium's: "
            print(
                "\n"
                + textwrap.indent(
                    textwrap.fill(others + ", ".join(listed["gymnasium"]), 100, break_on_hyphens=False), "  "
                )
            )
        print()
    print("SETTINGS OF ANY RUN\n", *_setting_lines(listed["settings"], ""), sep="\n")
    print("\nChange one with --set KEY=VALUE. 'auto' follows from the task.")


def _setting_lines(described: list[dict[str, Any]], prefix: str) -> Iterator[str]:
    for each in described:
        default = "auto" if each["default"] is None else json.dumps(each["default"]).strip('"')
        options = f" ({each['takes']})" if each["takes"].startswith("one of") else ""
        yield f"    {prefix + each['name']:<22}{default:<12}{each['help']}{options}"


def _parsed(assignments: list[str] | None) -> dict[str, Any]:
    from optomotor.runs.config import parse_assignments

    return parse_assignments(assignments or [])


def _scored(result: dict[str, Any]) -> str:
    error = figure(float(f"{result['standard_error']:.2g}"))
    conditions = "".join(f", {name}={value}" for name, value in result.get("conditions", {}).items())
    return (
        f"{result['metric']} {figure(result['score'])} ± {error} over {result['episodes']} fresh episodes{conditions}"
    )


def _trained(run: dict[str, Any]) -> str:
    lines = [_scored(run), f"{run['steps']:,} steps in {run['seconds']:.1f} s"]
    if "reached" in run:
        lines[1] += f"; target reached after {run['seconds_to_target']:.1f} s" if run["reached"] else "; target missed"
    return "\n".join([*lines, f"report: {Path(run['run'], 'report.html')}"])


@contextlib.contextmanager
def _verb() -> Iterator[None]:
    """Send all that an environment prints, from Python or C, to standard error; and give failures a status."""
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped. Any earlier checkpoint is intact.", file=sys.stderr)
        raise typer.Exit(Interrupted.exit_status) from None
    except OptomotorError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    finally:
        # Descriptor 1 stays diverted, for what C has buffered or prints as the process ends.
        sys.stdout = os.fdopen(results, "w", encoding=sys.stdout.encoding, errors="backslashreplace")


def main() -> None:
    """The process is our own, so it may be tuned in ways that a library must not impose on its host."""
    if platform.libc_ver()[0] == "glibc":
        # Keep freed memory: faulting it in again takes up to half of a convolutional step.
        trim_threshold, mmap_threshold = -1, -3
        for option, value in ((trim_threshold, 2**28), (mmap_threshold, 2**25)):
            ctypes.CDLL(None).mallopt(option, value)
    gc.set_threshold(100_000, 20, 100)  # Importing and tracing make many objects and little garbage.
    atexit.register(gc.freeze)  # Spares a last search through all of JAX for garbage.
    app(prog_name="optomotor")
