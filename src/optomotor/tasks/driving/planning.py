"""Fit a request to a drive: its parts, the window, the simulator and the learner's settings."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from optomotor import registry, settings
from optomotor.data.discovery import find_images
from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import vehicle_size
from optomotor.data.image_set import Split
from optomotor.data.pictures import ImageShape
from optomotor.envs.compiled import CompiledEnvFactory
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.tasks import pretrained
from optomotor.tasks.driving import results, splits
from optomotor.tasks.driving.job import DrivingJob
from optomotor.tasks.driving.model import Driver
from optomotor.tasks.driving.settings import DrivingSettings
from optomotor.tasks.driving.simulator.lane import Steering
from optomotor.tasks.driving.simulator.path import SHORTEST_STEP, STEP_SECONDS
from optomotor.tasks.driving.simulator.road import Road
from optomotor.tasks.driving.simulator.vehicle import Vehicle
from optomotor.tasks.driving.simulator.window import Window
from optomotor.tasks.driving.tracks import Track, Tracks
from optomotor.tasks.kind import TrainRequest
from optomotor.tasks.loading import load_network
from optomotor.tasks.policies.planning import make_job, require_known_settings
from optomotor.training.config import Config
from optomotor.training.folder import RunFolder, read_json, write_text
from optomotor.training.plan import Plan, with_budget

STEPS_PER_METRE, FEWEST_STEPS, MOST_STEPS = 600, 300_000, 1_500_000
"""The budget if the user gives none. Learning from reward always gets the most."""
USUAL_DELAY = 0.15
"""If nothing gives the delay, training covers from none to twice this many seconds."""
KNOWN_DELAY_SPREAD = 0.075
INHERITED = "holdout", "validation", "blocks", "fold", "lane", "rows", "columns", "hidden", "activation"


def make_plan(request: TrainRequest, task: Road | list[Drive]) -> Plan:
    config, resumed, say = request.config, request.resumed, request.say
    algo, supervisor = str(config.algo), request.algorithm.supervisor
    require_known_settings(request, DrivingSettings)
    drives = [task.recording(config.seed)] if isinstance(task, Road) else task
    recorded = _describe_drives(drives, task)
    if resumed and (read_json(resumed.splits) or recorded)["drives"] != recorded["drives"]:
        raise BadInput(
            f"{resumed.path} was trained on another drive, or on other telemetry, and resumes on that alone."
        )
    for drive in drives:
        for text in drive.notes:
            say(f"{drive.name}: {text}")
        if drive.assumed:
            values = ", ".join(f"{name} {value:g}" for name, value in drive.assumed.items())
            say(f"{drive.name}: Estimated or assumed: {values}. See: optomotor watch {drive.name}")

    start = _load_start(request)
    if config.init and not resumed:
        config = _inherit_settings(config, supervisor)
    asked = _fit_settings(config, task, drives)
    drives = [drive.scaled(1 / asked.lane) for drive in drives]
    parts = {"training": drives} if isinstance(task, Road) else splits.split_drives(drives, asked)
    say(", ".join(f"{name} {asked.lane * sum(each.length for each in part):,.0f} m" for name, part in parts.items()))
    if config.encoder and not resumed and "test" in parts:
        _require_unseen_by_encoder(config.encoder, request.encoder_module, parts["test"])
    window = start.window if start else _fit_window(drives, asked)
    steering = start.steering if start else _fit_steering(window, parts["training"], supervisor)
    vehicle = Vehicle(asked.delay, asked.delay_spread, asked.steering_error)
    training = Track.recorded(window, parts["training"], steering, vehicle)
    for warning in training.warnings:
        say(warning)
    all_tracks = Tracks(task, parts, training, config.seed, asked.lane)

    chosen = {**registry.PRESETS.get(("driving", algo), {})}
    if training.lane.wide:
        chosen |= registry.PRESETS.get(("driving with a wide camera", algo), {})
    request = dataclasses.replace(request, config=dataclasses.replace(config, settings={**chosen, **config.settings}))
    env = CompiledEnvFactory(str(config.task), dataclasses.replace(training.lane, supervisor=supervisor))
    if objection := request.algorithm.objection(env.spaces):
        raise BadInput(f"{algo} cannot learn from a drive: {objection}.")
    config, policy_job = make_job(request, env)
    if start and not resumed:
        policy_job.state = policy_job.algorithm.start_from(policy_job.state, start.policy)
    job = DrivingJob(policy_job, all_tracks)
    usual = int(np.clip(round(STEPS_PER_METRE * training.lane.course.length, -4), FEWEST_STEPS, MOST_STEPS))
    usual = usual if supervisor else MOST_STEPS
    config = with_budget(config.override(settings.values_of(asked)), usual)
    return Plan(config, job, usual, functools.partial(results.finish_run, job), functools.partial(_record, recorded))


def _load_start(request: TrainRequest) -> Driver | None:
    """The driver whose window and steering this run must keep: its own, or that of --init."""
    config, resumed = request.config, request.resumed
    if resumed and resumed.model.exists():
        return load_network(resumed, request.encoder_module, config.kind)
    return load_network(RunFolder(config.init), None, config.kind) if config.init else None


def _inherit_settings(config: Config, supervisor: str | None) -> Config:
    """Keep the network's shape, and keep the blocks, so that nothing which --init trained on is scored."""
    first = RunFolder(str(config.init)).read_config()
    if first.algo != config.algo or not supervisor or first.encoder or "pretrained" in first.settings:
        raise BadInput(
            "On a drive, --init continues a run of dagger or imitation with the same algorithm and no encoder."
        )
    inherited = {name: first.settings[name] for name in INHERITED if name in first.settings}
    given = settings.values_of(settings.build(DrivingSettings, config.settings)) | dict(config.settings)
    for name, value in inherited.items():
        if name in config.settings and np.any(given[name] != value):
            raise BadInput(f"With --init, {name} stays as it is in {config.init}, which has {value}.")
    return dataclasses.replace(config, settings={**config.settings, **inherited})


def _fit_settings(config: Config, task: Road | list[Drive], drives: Sequence[Drive]) -> DrivingSettings:
    asked = settings.build(DrivingSettings, config.settings)
    if isinstance(task, Road) and asked.lane not in (None, 1):
        raise BadInput("The lane of road is always 1 m.")
    size = vehicle_size(drives[0].camera.height_m)
    asked = settings.with_defaults(asked, validation=0.1 * (config.target is not None), lane=size)
    if asked.holdout + asked.validation > 0.95:
        raise BadInput("holdout and validation leave nothing to train on.")
    if measured := [drive.controls.delay for drive in drives if drive.controls]:
        asked = settings.with_defaults(asked, delay=round(float(np.median(measured)), 3))
    is_known = asked.delay is not None
    asked = settings.with_defaults(
        asked, delay=USUAL_DELAY, delay_spread=KNOWN_DELAY_SPREAD if is_known else USUAL_DELAY
    )
    blocks = splits.usual_blocks([drive.scaled(1 / asked.lane) for drive in drives], asked.holdout)
    return settings.with_defaults(asked, blocks=blocks)


def _fit_window(drives: Sequence[Drive], asked: DrivingSettings) -> Window:
    kept = [stretch.thin(STEP_SECONDS / 2, SHORTEST_STEP) for drive in drives for stretch in drive.stretches]
    spacing = max(np.percentile(np.diff(stretch.distances), 90) for stretch in kept)
    sharp_bend = np.percentile(np.abs(_human_curvatures(drives)), 90)
    return Window.fit_to(
        [drive.camera for drive in drives], spacing, asked.rows, asked.columns, 1 / (sharp_bend + 1e-9)
    )


def _record(recorded: Json, folder: RunFolder) -> None:
    if not folder.splits.exists():
        write_text(folder.splits, json.dumps(recorded))


def _require_unseen_by_encoder(source: str, module: object, test: Sequence[Drive]) -> None:
    """An autoencoder may have been trained on this very drive's frames."""
    from optomotor.tasks.images import provenance

    if not (encoder := pretrained.load_encoder(source, module)):
        return
    records = provenance.encoder_fingerprints(source, cast(ImageShape, encoder.shape), None) or []
    for drive in test if records else ():
        numbers = np.concatenate([stretch.frames for stretch in drive.stretches])
        frames = find_images([*drive.footage.frames(numbers[:: len(numbers) // 64 + 1])])
        if (provenance.Pixels(frames).latest_splits(records, np.arange(len(frames.names))) < Split.TEST).mean() > 0.1:
            raise BadInput(
                f"The encoder has learnt from the blocks of {drive.name} that are kept for the score. "
                "Train it on other footage, or do without a score: --set holdout=0."
            )


def _describe_drives(drives: Sequence[Drive], task: Road | list[Drive]) -> Json:
    roots = [] if isinstance(task, Road) else [str(Path(drive.name).absolute()) for drive in drives]
    return {"roots": roots, "drives": [drive.fingerprint for drive in drives]}


def _human_curvatures(drives: Sequence[Drive]) -> np.ndarray:
    return np.concatenate([each.curvatures(each.distances) for drive in drives for each in drive.stretches])


def _fit_steering(window: Window, drives: Sequence[Drive], supervisor: str | None) -> Steering:
    """The human's sharpest turn, and enough more to come back from the widest angle that the camera allows."""
    angle = window.farthest([drive.camera for drive in drives], "turned", math.pi / 4)
    usual = max(float(np.percentile(np.abs(_human_curvatures(drives)), 99.5)), 0.01)
    sharpest = round(usual + min(0.17, max(0.4 * angle, 0.02)), 4)
    if supervisor == "human":  # It regresses on curvature itself, in units that make a bend about ½.
        return Steering(round(2 * usual, 4), round(2 * usual, 4))
    if supervisor == "teacher":
        return Steering(sharpest, sharpest)
    return Steering(min(max(round(1.5 * usual, 4), 0.05), sharpest), sharpest)
