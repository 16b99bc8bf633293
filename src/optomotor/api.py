"""The verbs. The command line is a thin layer over these, with the same names.

JAX is imported only after the task is open: bad input is answered at once, and an environment's
worker processes start up while JAX loads.
"""

import builtins
import contextlib
import functools
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from optomotor import registry, requests, user_algorithms
from optomotor.errors import BadInput, Interrupted
from optomotor.jsontypes import Json
from optomotor.run_result import Run
from optomotor.tasks.kind import ModelRequest, PredictOptions, Task
from optomotor.tasks.loading import kind_of_model, load_model, load_network
from optomotor.tasks.tables import write_table
from optomotor.training.config import Config
from optomotor.training.folder import RunFolder, check_output, write_text
from optomotor.user_algorithms import AlgorithmArgument

PathLike = str | os.PathLike[str]
Callback = Callable[[dict[str, float]], object]


def train(
    task: object = None,
    algo: AlgorithmArgument = None,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    target: float | None = None,
    encoder: object = None,
    init: PathLike | None = None,
    config: PathLike | None = None,
    set: Mapping[str, object] | None = None,
    ray: str | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    started: float | None = None,
    **more: object,
) -> Run:
    """Learn `task` and leave a run folder. Settings go in `set` or as keywords, as in `gamma=0.9`.

    `algo` is a name, `my_file.py:Name` or your own `Algorithm` class. `epochs` is the budget for images, and in an
    environment the algorithm's setting of that name. `encoder` is a run or an Equinox module, and `init` a run to
    train further. `callback` gets each row of metrics, and ends the run by returning true. Seconds count from
    `started`, a `time.perf_counter()`, or from now.
    """
    started = started or time.perf_counter()
    budget = {"steps": steps, "epochs": epochs, "minutes": minutes, "target": target, "seed": seed}
    settings = {**(set or {}), **more}
    _require_callable(callback)
    if out:
        RunFolder(out).require_free()
    resolved_task, asked = requests.parse_request(
        requests.as_task(task), algo, config, encoder, settings, tensorboard, budget, init
    )
    with requests.plan_run(resolved_task, asked, user_algorithms.locate(algo), encoder, None, ray, quiet) as plan:
        from optomotor.runner import train_and_report
        from optomotor.training.loop import Loop

        folder = RunFolder(out) if out else RunFolder.unused(str(plan.config.task), str(plan.config.algo))
        with folder.created(plan.config), _how_to_resume(folder, plan.config):
            plan.record_data(folder)
            loop = Loop(plan.job, plan.config, started)
            return Run(train_and_report(loop, plan, folder, quiet, resumed=False, callback=callback))


def resume(
    run: PathLike,
    task: object = None,
    *,
    algo: AlgorithmArgument = None,
    steps: int | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    target: float | None = None,
    encoder: object = None,
    ray: str | None = None,
    jobs: int | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    callback: Callback | None = None,
    started: float | None = None,
) -> Run:
    """Carry on with a run from its last checkpoint, or with a sweep. A budget given here is the new total.

    A run folder holds no code, so your own `task`, `algo` or `encoder` must be given again.
    """
    started, folder, named = started or time.perf_counter(), RunFolder(run), requests.as_task(task)
    _require_callable(callback)
    if folder.sweep.is_file():
        from optomotor.sweeps.launch import Resources, resume_sweep

        if steps or epochs or minutes or target is not None or tensorboard:
            raise BadInput(
                f"A sweep keeps its budget. To train its best run further: optomotor resume {folder.path}/best"
            )
        if callback:
            raise BadInput("A sweep's runs are in other processes, so it takes no callback.")
        return Run(resume_sweep(folder, named, algo, Resources(ray, jobs, quiet, started)))
    folder.read_config()
    with folder.locked():
        saved = folder.read_config()
        folder.require_resumable()
        asked = requests.with_tensorboard(saved, tensorboard)
        asked = asked.override(steps=steps, epochs=epochs, minutes=minutes, target=target)
        kind = registry.get_kind(saved.kind)
        resolved_task = named or kind.saved_task(saved, folder)
        kind.require_same_task(resolved_task, saved, folder)
        algorithms = user_algorithms.locate_again(algo, saved.algo)
        with requests.plan_run(resolved_task, asked, algorithms, encoder, folder, ray, quiet) as plan:
            from optomotor.runner import train_and_report
            from optomotor.training.loop import Loop
            from optomotor.training.plan import extend_budget

            loop = Loop(plan.job, plan.config, started)
            loop.restore(folder)
            folder.read_metrics()  # Damage is found before anything changes.
            folder.read_result()
            new_budget = bool(steps or epochs or minutes)
            loop.config = extend_budget(saved, loop, plan.usual_steps, new_budget, new_target=target is not None)
            write_text(folder.config, loop.config.as_toml())
            plan.record_data(folder)
            with _how_to_resume(folder, saved):
                return Run(train_and_report(loop, plan, folder, quiet, resumed=True, callback=callback))


def sweep(
    task: object = None,
    algo: AlgorithmArgument = None,
    *,
    out: PathLike | None = None,
    seeds: int | None = None,
    grid: Mapping[str, object] | None = None,
    search: Mapping[str, object] | None = None,
    trials: int | None = None,
    wave: int | None = None,
    encoder: PathLike | None = None,
    config: PathLike | None = None,
    set: Mapping[str, object] | None = None,
    ray: str | None = None,
    jobs: int | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    started: float | None = None,
    **more: object,
) -> Run:
    """Train over `seeds` for each point of a `grid` of lists, or for `trials` points of a `search`.

    A search takes a (low, high) tuple or a list for each name. Budgets, `seed` and settings are as for `train`.
    """
    from optomotor.sweeps.launch import Resources, start_sweep
    from optomotor.sweeps.space import SearchSpace

    started = started or time.perf_counter()
    budget = {name: more.pop(name, None) for name in ("steps", "epochs", "minutes", "target", "seed")}
    if requests.module_of(encoder) is not None:
        raise BadInput("A sweep's encoder must be a run folder, not a module.")
    space = SearchSpace.of(grid or {}, search or {}, seeds=seeds, trials=trials, wave=wave)
    algorithms = user_algorithms.locate(algo, *space.algorithms)
    settings = {**(set or {}), **more}
    resolved_task, asked = requests.parse_request(
        requests.as_task(task), algo, config, encoder, settings, tensorboard, budget
    )
    folder = RunFolder(out) if out else None
    resources = Resources(ray, jobs, quiet, started)
    return Run(start_sweep(folder, resolved_task, algorithms, asked, space.with_algorithm_names(), resources))


def eval(
    run: PathLike,
    task: object = None,
    *,
    episodes: int | None = None,
    seed: int | None = None,
    deterministic: bool | None = None,
    set: Mapping[str, object] | None = None,
    encoder: object = None,
) -> Run:
    """Score a run's model on fresh episodes, its test images or its unseen stretch, or on another task of the kind.

    A policy acts as its run chose, unless `deterministic` is given. The run's own `seed` repeats its final score.
    """
    started, folder = time.perf_counter(), RunFolder(run)
    config = folder.read_config()
    request = ModelRequest(folder, config, requests.as_task(task), seed, episodes, deterministic, set or {}, encoder)
    scores = registry.get_kind(config.kind).evaluate(request)

    from optomotor.runner import identify

    latest = folder.read_result() or (folder.read_metrics() or [{}])[-1]
    spent = {"steps": latest.get("steps", 0), "seconds": round(time.perf_counter() - started, 3)}
    return Run(identify(config, folder) | spent | scores)


def predict(
    run: PathLike,
    *files: PathLike | Sequence[PathLike],
    min_score: float | None = None,
    out: PathLike | None = None,
    coco: PathLike | None = None,
    labels: PathLike | None = None,
    csv: PathLike | None = None,
    top: int | None = None,
    encoder: object = None,
) -> builtins.list[Json]:
    """All of `predictions`, as a list."""
    return [
        *predictions(
            run, *files, min_score=min_score, out=out, coco=coco, labels=labels, csv=csv, top=top, encoder=encoder
        )
    ]


def predictions(
    run: PathLike,
    *files: PathLike | Sequence[PathLike],
    min_score: float | None = None,
    out: PathLike | None = None,
    coco: PathLike | None = None,
    labels: PathLike | None = None,
    csv: PathLike | None = None,
    top: int | None = None,
    encoder: object = None,
) -> Iterator[Json]:
    """A line for each image, or each frame of a video, in the files, folders, cameras and streams given.

    The lines are also written to the table `csv`. A classifier lists its `top` likeliest classes.
    A detector shows boxes from `min_score` up, draws them into the folder `out`, and writes COCO's results to `coco`.
    It writes them as `labels` too: YOLO's into a folder, or COCO's into a .json file.
    """
    groups = ([each] if isinstance(each, str | os.PathLike) else each for each in files)
    names = [os.fspath(file) for group in groups for file in group]
    if not names:
        raise BadInput("Name at least one file or folder of images.")
    _check_min_score(min_score)
    if top is not None and top < 1:
        raise BadInput(f"--top must be at least 1, not {top}.")
    table = check_output(csv, ".csv", "--csv") if csv else None
    folder = RunFolder(run)
    network = load_network(folder, encoder)
    pictures_folder = Path(out) if out else None
    coco_file = check_output(coco, ".json", "--coco") if coco else None
    kind = kind_of_model(folder)
    if top and not kind.ranks_classes:
        raise BadInput(f"--top lists a classifier's likeliest classes, and {folder.path} is not a classifier.")
    options = PredictOptions(min_score, pictures_folder, coco_file, top, Path(labels).expanduser() if labels else None)
    lines = kind.predict(folder, network, names, options)
    if table:
        lines = write_table(lines, table, kind.table_columns(network, top), functools.partial(kind.table_row, network))
    yield from lines


def watch(
    run: PathLike,
    task: object = None,
    *,
    out: PathLike | None = None,
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    encoder: object = None,
) -> Path:
    """Film one whole episode into `out`, or `video.mp4` in the run folder.

    Given a drive in place of a run, draw the recorded path and the horizon over it, into `NAME-path.mp4`.
    """
    folder = RunFolder(run)
    if task is None and not folder.config.exists() and not folder.sweep.exists():
        for kind in map(registry.get_kind, registry.KINDS):
            if film := kind.preview(Task(run), Path(out) if out else None, seed, set or {}):
                return film
    config = folder.read_config()
    path = check_output(out or folder.path / "video.mp4", ".mp4")
    request = ModelRequest(folder, config, requests.as_task(task), seed, settings=set or {}, encoder_module=encoder)
    registry.get_kind(config.kind).watch(request, path)
    return path


def report(*runs: PathLike, out: PathLike | None = None) -> Path:
    """Write one run's page into its folder, or a comparison of several to `comparison.html`."""
    listed = runs[0] if len(runs) == 1 and isinstance(runs[0], builtins.list | tuple) else runs
    folders = [*{RunFolder(run).path.resolve(): RunFolder(run) for run in listed}.values()]
    if not folders:
        raise BadInput("Name at least one run folder to report on.")
    folders[0].require_no_link_out()
    if not (of_sweep := len(folders) == 1 and folders[0].sweep.is_file()):
        folders[0].read_config()
    path = check_output(out or (folders[0].report if len(folders) == 1 else "comparison.html"), ".html")

    from optomotor.reports.page import write_report, write_sweep_report

    if of_sweep:
        write_sweep_report(path, folders[0])
    else:
        write_report(path, folders)
    return path


def export(
    run: PathLike,
    task: object = None,
    *,
    out: PathLike | None = None,
    portable: bool = False,
    int8: bool = False,
    min_score: float | None = None,
    deterministic: bool | None = None,
    encoder: object = None,
) -> Path:
    """Write the model to `out`, or `model.onnx` in the run folder, once its answers have matched `predict`'s.

    A `portable` file has fixed shapes and plain operators. `int8` quantises it on the run's images, which are named
    again as `task` if they have moved. A policy acts as its run chose, unless `deterministic` is given.
    A detector keeps the boxes that reach their class's threshold, or else `min_score`.
    """
    _check_min_score(min_score)
    folder = RunFolder(run)
    config, path = folder.read_config(), check_output(out or folder.onnx, ".onnx")

    from optomotor.compiling import jax_session
    from optomotor.exports.writing import write_onnx

    kind = registry.get_kind(config.kind)
    network = load_network(folder, encoder, kind.name)
    if deterministic is not None:
        network = kind.choose_actions(network, deterministic, folder)
    if min_score is not None:
        network = kind.set_min_score(network, min_score, folder)
    with jax_session():
        examples = kind.export_examples(ModelRequest(folder, config, requests.as_task(task)), network, required=int8)
        write_onnx(path, config, kind.signature(network), examples, portable, int8)
    return path


def load(run: PathLike, encoder: object = None) -> Any:
    """A run's model, from its folder or from `model.safetensors` alone. `encoder` is its own module, if it had one."""
    return load_model(RunFolder(run), encoder)


def list(name: str | None = None) -> Json:
    """The tasks, the algorithms and their settings, or only the algorithm or built-in task of that `name`."""
    from optomotor.catalogue import catalogue, describe_one

    return catalogue() if name is None else describe_one(name)


def _require_callable(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise BadInput(f"callback must be a function of one row of metrics, not a {type(callback).__name__}.")


@contextlib.contextmanager
def _how_to_resume(folder: RunFolder, config: Config) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        words = ["optomotor", "resume", str(folder.path), *registry.get_kind(config.kind).resume_arguments(config)]
        if user_algorithms.is_user_code(config.algo):
            words += ["--algo", str(config.algo)]
        raise Interrupted(f"{stop} Carry on with: {shlex.join(words)}") from None


def _check_min_score(min_score: float | None) -> None:
    if min_score is not None and not 0 <= min_score <= 1:
        raise BadInput(f"--min-score must be from 0 to 1, not {min_score}.")
