"""A driver's score, at the end of a run or from `eval`."""

import json
import math
from pathlib import Path

import numpy as np

from optomotor import settings
from optomotor.algorithms.evaluation import standard_error
from optomotor.data.drives.drive import Drive
from optomotor.envs.interface import SeedStream
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.tasks.driving import figures, splits, videos
from optomotor.tasks.driving.job import CHECK_METRES, SCORE_METRES, DrivingJob
from optomotor.tasks.driving.model import Driver
from optomotor.tasks.driving.settings import METRIC, DrivingSettings, ScoringSettings
from optomotor.tasks.driving.simulator import passes
from optomotor.tasks.driving.simulator.path import CELL_METRES
from optomotor.tasks.driving.simulator.road import Road
from optomotor.tasks.driving.simulator.vehicle import Vehicle
from optomotor.tasks.driving.simulator.window import INTERVENTION_OFFSET
from optomotor.tasks.driving.tracks import Track, rng_for
from optomotor.tasks.policies.settings import EvaluationSettings
from optomotor.training.config import Config
from optomotor.training.folder import RunFolder, read_json, write_text
from optomotor.training.loop import Loop

RECOVERY_TRIALS = 96
CLIP_STEPS = 250
LAPS_SHARE = 0.25
"""The test blocks count as laps if more than this share of them looks like places that were trained on."""


def finish_run(job: DrivingJob, loop: Loop, folder: RunFolder) -> Json:
    """The last policy is the model, so no stretch has had a say in it."""
    evaluation, all_tracks, driver = (
        settings.build(EvaluationSettings, loop.config.settings),
        job.all_tracks,
        job.driver,
    )
    job.save_model(folder)
    trained, steps = score_driver(
        all_tracks.training, driver, all_tracks.seed, evaluation.episodes, recovering=not all_tracks.test
    )
    result: Json = {"metric": METRIC, "score": None}
    if all_tracks.test:
        result, steps = score_driver(all_tracks.test, driver, all_tracks.seed, evaluation.episodes)
        result["stretch"] = "new roads" if isinstance(all_tracks.task, Road) else "test"
        seen_before = splits.share_seen_before(all_tracks.parts.get("test", ()), all_tracks.parts["training"])
        result["road"] = "laps" if seen_before > LAPS_SHARE else "unseen"
    if "validation" in all_tracks.parts or isinstance(all_tracks.task, Road):
        rng = rng_for(all_tracks.seed, SeedStream.CHECKS)
        checked = passes.drive_passes(all_tracks.checks.lane, driver.policy, rng, SCORE_METRES)
        result["validation"] = checked.interventions_per_km / driver.lane_m
    shown = all_tracks.test or all_tracks.training
    write_text(folder.exhibits, json.dumps(figures.make_exhibits(shown, driver, steps)))
    if evaluation.video:
        videos.write_policy_video(folder.clip, shown, driver, all_tracks.seed, CLIP_STEPS)
    assumed = {drive.name: drive.assumed for drive in all_tracks.parts["training"] if drive.assumed}
    lengths = {
        name: round(driver.lane_m * sum(each.length for each in part), 1) for name, part in all_tracks.parts.items()
    }
    notes = [f"{drive.name}: {text}" for drive in all_tracks.parts["training"] for text in drive.notes]
    notes += all_tracks.training.warnings
    of_drives = {"metres": lengths, "assumed": assumed, "data": {"notes": notes}}
    return {**describe_track(all_tracks.training, driver.lane_m), **result, "trained": trained, **of_drives}


def choose_track(
    folder: RunFolder,
    config: Config,
    driver: Driver,
    task: Road | list[Drive],
    scoring: ScoringSettings,
    is_own: bool,
) -> tuple[Track, str]:
    """Where `eval` and `watch` drive, and its name. A drive that the run has not seen is driven whole.

    The run knows its drives by their routes and by their places. `is_own` stands in where it has lost that record.
    """
    window, steering = driver.window, driver.steering
    asked = settings.build(DrivingSettings, config.settings)
    vehicle = Vehicle(asked.delay if scoring.delay is None else scoring.delay)
    if isinstance(task, Road):
        return Track.exact(window, task, rng_for(config.seed, SeedStream.SCORING), steering, vehicle), "new roads"
    task = [drive.scaled(1 / driver.lane_m) for drive in task]
    recorded = read_json(folder.splits) or {}
    places = {Path(root).resolve() for root in recorded.get("roots", ())}

    def was_trained_on(drive: Drive) -> bool:
        in_place = Path(drive.name).resolve() in places if places else is_own
        return in_place or drive.fingerprint in recorded.get("drives", ())

    own, new = ([drive for drive in task if was_trained_on(drive) == flag] for flag in (True, False))
    name = scoring.stretch or ("test" if asked.holdout else "all")
    if own and name != "all":
        parts = splits.split_drives(own, asked)
        if name not in parts:
            raise BadInput(f"{folder.path} has no {name} stretch. It has: {', '.join(parts)}, all.")
        own = parts[name]
    return Track.recorded(window, [*own, *new], steering, vehicle), name if own else "another drive"


def describe_track(track: Track, lane_m: float) -> Json:
    """The window, and how far from the human's pose the car can be before the window leaves the frame."""
    window, limits = track.lane.scene.window, track.lane.limits
    return {
        "window": {
            "rows": window.rows,
            "columns": window.columns,
            "distinct_columns": window.distinct[0],
            "distinct_rows": window.distinct[1],
            "width_degrees": round(2 * math.degrees(math.atan(window.half_width)), 2),
            "nearest_m": round(lane_m * window.height / window.bottom, 2),
            "farthest_m": round(lane_m * window.height / window.top, 2),
        },
        "limits": {
            "lane_m": lane_m * INTERVENTION_OFFSET,
            "offset_m": round(lane_m * limits.left, 3),
            "heading_degrees": round(math.degrees(limits.turned), 2),
            "curvature": round(track.lane.steering.sharpest / lane_m, 5),
        },
        "delay": track.lane.vehicle.delay,
    }


def score_driver(
    track: Track, driver: Driver, seed: int, count: int | None, recovering: bool = True
) -> tuple[Json, passes.Steps]:
    lane, policy, rng = track.lane, driver.policy, rng_for(seed, SeedStream.SCORING, 1)
    steps = passes.drive_passes(lane, policy, rng, SCORE_METRES, count)
    straight = passes.drive_passes(lane, passes.Straight(), rng_for(seed, SeedStream.SCORING, 1), CHECK_METRES, count)
    metres = driver.lane_m * steps.metres.astype(float)
    steady = (metres[1:] > 0) & (metres[:-1] > 0) & ~steps.intervened[:-1]
    changes = np.abs(np.diff(steps.curvature, axis=0))[steady].sum(dtype=float) / driver.lane_m
    _, ours, humans = passes.steer_recorded_frames(lane, policy)
    result = {
        "metric": METRIC,
        "score": steps.interventions_per_km / driver.lane_m,
        **_error_over_blocks(track, steps, driver.lane_m),
        "straight": straight.interventions_per_km / driver.lane_m,
        "episodes": metres.shape[1],
        "km": round(float(metres.sum()) / 1000, 3),
        "interventions": int(steps.intervened.sum()),
        "mean_offset_m": round(driver.lane_m * float(np.average(np.abs(steps.car.left), weights=metres)), 4),
        "curvature_change_per_m": float(f"{changes / max(metres[:-1][steady].sum(), 1e-9):.4g}"),
        "correlation": round(float(np.corrcoef(ours, humans)[0, 1]), 4) if np.ptp(ours) and np.ptp(humans) else None,
    }
    if recovering:
        (offset, angle) = passes.near_crash_pose(lane)
        sideways = passes.measure_recovery(lane, policy, rng, RECOVERY_TRIALS, offset, 0.0)
        turned = passes.measure_recovery(lane, policy, rng, RECOVERY_TRIALS, 0.0, angle)
        result["recovery"] = {
            "offset_m": round(driver.lane_m * sideways.offset, 3),
            "from_offset": round(sideways.share, 4),
            "offset_trials": sideways.trials,
            "heading_degrees": round(math.degrees(turned.angle), 2),
            "from_heading": round(turned.share, 4),
            "heading_trials": turned.trials,
        }
    return result, steps


def _error_over_blocks(track: Track, steps: passes.Steps, lane_m: float) -> Json:
    """All passes over one unbroken block are one sample of the road. A single block gives no standard error."""
    starts = np.unique(np.asarray(track.lane.course.start))
    block = np.searchsorted(starts, steps.car.along[0] + CELL_METRES / 2) - 1
    block = np.unique(block, return_inverse=True)[1]
    kilometres = np.bincount(block, steps.metres.sum(0)) * lane_m / 1000
    interventions = np.bincount(block, steps.intervened.sum(0))
    # This is the standard error of a ratio, since the blocks differ in length.
    surplus = interventions - kilometres * interventions.sum() / kilometres.sum()
    error = {"standard_error": standard_error(surplus) / float(kilometres.mean())} if len(surplus) > 1 else {}
    return {**error, "blocks": len(surplus)}
