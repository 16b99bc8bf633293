"""The command line: arguments in, one of the verbs in `api`, and text or JSON out."""

import atexit
import contextlib
import functools
import gc
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

import optomotor
from optomotor import requests, summaries, user_algorithms
from optomotor.errors import BadInput, Interrupted, OptomotorError
from optomotor.machine import tune_own_process
from optomotor.streams import ignore_write_errors
from optomotor.tasks.loading import kind_of_model
from optomotor.tasks.recognition import find_kind
from optomotor.training.folder import RunFolder
from optomotor.training.progress import printable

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


RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
MinScore = Annotated[float | None, _option("The lowest score of a box; by default each class's own.", metavar="P")]
NamedAgain = Annotated[
    str | None, typer.Argument(metavar="[TASK]", help="Needed when it is your own code, or has moved.")
]
Steps = Annotated[
    float | None, _option("The budget, in environment steps, or for images in gradient updates.", metavar="N")
]
Epochs = Annotated[float | None, _option("The budget, in passes over the training images.", metavar="N")]
Minutes = Annotated[float | None, _option("The budget in minutes, scoring and report included.", metavar="M")]
Target = Annotated[float | None, _option("Stop once the validation score reaches this.", metavar="SCORE")]
Seed = Annotated[int | None, _option("The random seed. The same seed repeats the run.", metavar="N")]
Set = Annotated[list[str] | None, _option("A setting; env.KEY goes to the environment.", "--set", metavar="KEY=VALUE")]
Task = Annotated[
    str | None,
    typer.Argument(metavar="TASK", help="Images, a drive, a built-in task, a Gymnasium id or my_file.py:Name."),
]
Algo = Annotated[
    str | None,
    _option("The algorithm, or your own as my_file.py:Name. By default it follows from the task.", metavar="NAME"),
]
Out = Annotated[Path | None, _option("The folder to fill; a new one under runs/ by default.", metavar="DIR")]
Encoder = Annotated[Path | None, _option("Start from the encoder of a run on images.", metavar="RUN")]
ConfigFile = Annotated[Path | None, _option("A TOML file, such as a run's config.toml.", metavar="FILE")]
Ray = Annotated[str | None, _option("A Ray cluster to work on, as HOST:PORT or auto.", metavar="ADDRESS")]
Jobs = Annotated[int | None, _option("A sweep's runs at a time; one for each core by default.", metavar="N")]
Board = Annotated[bool, _option("Write the metrics for TensorBoard too.", "--tensorboard")]
Deterministic = Annotated[
    bool | None,
    _option("Take the best actions, or sample them. By default, as the run chose.", "--deterministic/--stochastic"),
]
Json = Annotated[bool, _option("Print JSON alone on standard output.", "--json")]
Quiet = Annotated[bool, _option("Show no progress.", "--quiet")]


@app.callback(invoke_without_command=True)
def _version(version: Annotated[bool, _option("Print the version.", "--version")] = False) -> None:
    if version:
        print(optomotor.__version__)
        raise typer.Exit


@app.command()
def train(
    task: Task = None,
    algo: Algo = None,
    out: Out = None,
    seed: Seed = None,
    steps: Steps = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    target: Target = None,
    encoder: Encoder = None,
    init: Annotated[
        Path | None, _option("Train a run's model further, on more images or classes.", metavar="RUN")
    ] = None,
    config: ConfigFile = None,
    ray: Ray = None,
    tensorboard: Board = False,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Learn a task, and leave a run folder with a model and a report."""
    budget = _budget(steps, epochs, minutes, target)
    with _verb():
        named = requests.as_task(task)
        if epochs is not None and named and not find_kind(named, user_algorithms.kinds_of(algo)).counts_epochs:
            raise BadInput(f"--epochs is a budget for images, and there are none at {task}. Give --steps or --minutes.")
        run = optomotor.train(
            named,
            algo,
            out=out,
            seed=seed,
            encoder=encoder,
            init=init,
            config=config,
            set=_parsed(assignments),
            ray=ray,
            tensorboard=tensorboard,
            quiet=quiet,
            **budget,
        )
    print(json.dumps(run) if as_json else summaries.describe_training(run))


@app.command()
def resume(
    run: RunArgument,
    task: NamedAgain = None,
    algo: Annotated[str | None, _option("Needed when the algorithm is your own code.", metavar="FILE:NAME")] = None,
    steps: Steps = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    target: Target = None,
    ray: Ray = None,
    jobs: Jobs = None,
    tensorboard: Board = False,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Carry on with a run or a sweep. A budget given here is the new total."""
    with _verb():
        result = optomotor.resume(
            run,
            task,
            algo=algo,
            ray=ray,
            jobs=jobs,
            tensorboard=tensorboard,
            quiet=quiet,
            **_budget(steps, epochs, minutes, target),
        )
    print(json.dumps(result) if as_json else summaries.describe_training(result))


@app.command()
def sweep(
    task: Task = None,
    algo: Algo = None,
    out: Out = None,
    seeds: Annotated[
        int | None, _option("Seeds for each trial: 5, or 3 in a grid, 1 in a search.", metavar="N")
    ] = None,
    grid: Annotated[list[str] | None, _option("Try each of these values.", metavar="KEY=A,B,C")] = None,
    search: Annotated[list[str] | None, _option("Search a range, or a list.", metavar="KEY=LOW..HIGH")] = None,
    trials: Annotated[int | None, _option("How many trials a search makes; 20 by default.", metavar="N")] = None,
    wave: Annotated[int | None, _option("Trials that a search makes at a time; 4 by default.", metavar="N")] = None,
    seed: Seed = None,
    steps: Steps = None,
    epochs: Epochs = None,
    minutes: Minutes = None,
    target: Target = None,
    encoder: Encoder = None,
    config: ConfigFile = None,
    ray: Ray = None,
    jobs: Jobs = None,
    tensorboard: Board = False,
    assignments: Set = None,
    as_json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train over seeds, a grid or a search, and compare. Budgets are for each run."""
    with _verb():
        space = {"seeds": seeds, "trials": trials, "wave": wave}
        varied = {"grid": _parsed(grid, "--grid"), "search": _parsed(search, "--search"), "set": _parsed(assignments)}
        asked = {"out": out, "seed": seed, "encoder": encoder, "config": config, "tensorboard": tensorboard}
        every: dict[str, Any] = space | varied | asked | _budget(steps, epochs, minutes, target)
        result = optomotor.sweep(task, algo, ray=ray, jobs=jobs, quiet=quiet, **every)
    print(json.dumps(result) if as_json else summaries.describe_training(result))


@app.command("eval")
def evaluate(
    run: RunArgument,
    task: NamedAgain = None,
    episodes: Annotated[int | None, _option("How many to play; 100 by default.", metavar="N")] = None,
    seed: Seed = None,
    deterministic: Deterministic = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Score a model on fresh episodes or test images."""
    with _verb():
        result = optomotor.eval(
            run, task, episodes=episodes, seed=seed, deterministic=deterministic, set=_parsed(assignments)
        )
    print(json.dumps(result) if as_json else summaries.describe_evaluation(result))


@app.command()
def predict(
    run: RunArgument,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Images, videos, folders, webcam:0 or a stream's URL.")
    ],
    min_score: MinScore = None,
    out: Annotated[Path | None, _option("A folder for the pictures with their boxes drawn.", metavar="DIR")] = None,
    coco: Annotated[Path | None, _option("Write the boxes as COCO results.", metavar="FILE")] = None,
    labels: Annotated[
        Path | None,
        _option(
            "Write the boxes as labels to correct: YOLO's into a folder, or COCO's into a .json file.", metavar="PATH"
        ),
    ] = None,
    csv: Annotated[Path | None, _option("Write the lines as a table too.", metavar="FILE")] = None,
    top: Annotated[
        int | None, _option("List this many of the likeliest classes.", "--top", "--top-k", metavar="K")
    ] = None,
    as_json: Json = False,
) -> None:
    """Run the model on images or videos, and print a line for each image or frame."""
    failed = False
    with _verb() as results:
        kind = functools.cache(lambda: kind_of_model(RunFolder(run)))
        lines = optomotor.predictions(
            run, *files, min_score=min_score, out=out, coco=coco, labels=labels, csv=csv, top=top
        )
        for line in lines:
            print(
                json.dumps(line) if as_json else summaries.describe_prediction(kind(), line), file=results, flush=True
            )
            failed |= "error" in line
    raise typer.Exit(BadInput.exit_status if failed else 0)


@app.command()
def watch(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run folder, or a drive to check its calibration.")],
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


@app.command()
def export(
    run: RunArgument,
    task: Annotated[str | None, typer.Argument(metavar="[TASK]", help="The run's images, if they have moved.")] = None,
    out: Annotated[Path | None, _option("RUN/model.onnx by default.", metavar="FILE")] = None,
    portable: Annotated[bool, _option("Fixed shapes and plain operators, for small runtimes.", "--portable")] = False,
    int8: Annotated[bool, _option("Quantise to 8 bits, and print the score before and after.", "--int8")] = False,
    min_score: MinScore = None,
    deterministic: Deterministic = None,
    as_json: Json = False,
) -> None:
    """Write the model as one ONNX file, checked against predict."""
    with _verb():
        path = optomotor.export(
            run, task, out=out, portable=portable, int8=int8, min_score=min_score, deterministic=deterministic
        )

        from optomotor.exports.writing import read_facts

        facts = read_facts(path)
    print(json.dumps({"onnx": str(path), **facts}) if as_json else summaries.describe_export(path, facts))


@app.command("list")
def catalogue(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One algorithm or built-in task.")] = None,
    as_json: Json = False,
) -> None:
    """Show the tasks, the algorithms and their settings."""
    with _verb():
        listed = optomotor.list(name)
    print(json.dumps(listed) if as_json else "\n".join(summaries.describe_catalogue(listed)))


def _parsed(assignments: list[str] | None, option: str = "--set") -> dict[str, object]:
    from optomotor.training.config import parse_assignments

    return parse_assignments(assignments or [], option)


def _budget(steps: float | None, epochs: float | None, minutes: float | None, target: float | None) -> dict[str, Any]:
    return {"steps": steps, "epochs": epochs, "minutes": minutes, "target": target, "started": optomotor.PROCESS_START}


@contextlib.contextmanager
def _verb() -> Iterator[TextIO]:
    """Send all that an environment prints, from Python or C, to standard error; and give failures a status."""
    results = open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield results
    except KeyboardInterrupt as stop:
        print(str(stop) or "Stopped. Any earlier checkpoint is intact.", file=sys.stderr)
        raise typer.Exit(Interrupted.exit_status) from None
    except OptomotorError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        raise typer.Exit(error.exit_status) from None
    finally:
        # Descriptor 1 stays diverted, for what C has buffered or prints as the process ends.
        sys.stdout = ignore_write_errors(results)


def main() -> None:
    tune_own_process()
    sys.stderr = ignore_write_errors(sys.stderr)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    atexit.register(gc.freeze)  # Spares a last search through all of JAX for garbage.
    app(prog_name="optomotor")
