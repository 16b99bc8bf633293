"""Driving: a policy that steers, learnt in a simulator that is made from a recorded drive."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from optomotor import settings
from optomotor.data.drives.layouts import drive_paths
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.reports.figures import Figures, RunRecord
from optomotor.tasks.driving.drives import ROAD, is_road, open_drives
from optomotor.tasks.driving.settings import METRIC, DrivingSettings, ScoringSettings
from optomotor.tasks.kind import Listing, ModelRequest, PredictOptions, Task, TrainRequest, format_score
from optomotor.tasks.loading import load_network
from optomotor.tasks.policies.settings import EncoderSettings, EvaluationSettings
from optomotor.tasks.stored import StoredDataKind
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, RunFolder, check_output, read_json
from optomotor.training.progress import format_number

if TYPE_CHECKING:
    from optomotor.exports.signatures import Signature
    from optomotor.tasks.driving.model import Driver, DriverModel
    from optomotor.tasks.driving.tracks import Track
    from optomotor.training.plan import Plan


class Driving(StoredDataKind["Driver"]):
    name = "driving"
    subject = "a drive"
    missing_data_prefix = "The run's drive is"
    metric = METRIC
    lower_is_better = True
    takes_init = True
    sweep_settings: ClassVar[Mapping[str, object]] = {"video": False, "validation": 0.1}
    curve_caption = (
        "Checks are fresh passes: on new roads, on the validation blocks, or if there are none on the training blocks."
    )
    video_caption = "Green is where the policy steers, blue is the human's path, and yellow is the policy's window."

    def recognises(self, task: Task) -> bool:
        return is_road(task.given) or bool(task.read(drive_paths))

    def holds_data(self, task: Task) -> bool:
        return self.recognises(task)

    def is_built_in(self, name: str) -> bool:
        return is_road(name)

    def task_name(self, task: Task) -> str:
        if isinstance(task.given, list | tuple):
            return ",".join(map(os.fspath, task.given))
        return super().task_name(task)

    def data_paths(self, task: Task) -> list[Path]:
        return [] if is_road(task.given) else task.read(drive_paths)

    def setting_groups(self) -> list[type]:
        return [DrivingSettings, EvaluationSettings, EncoderSettings]

    @contextlib.contextmanager
    def plan(self, request: TrainRequest) -> Iterator["Plan"]:
        if not is_road(request.task.given):
            request.say("Reading the motion in the frames. This takes a while the first time.")
        drives = open_drives(request.task, request.config.env, _refines(request.config))

        from optomotor.compiling import jax_session
        from optomotor.tasks.driving.planning import make_plan

        with jax_session():
            yield make_plan(request, drives)

    def restore(self, arrays: Arrays, header: Json, encoder_module: object) -> "Driver":
        from optomotor.tasks.driving.model import Driver
        from optomotor.tasks.policies.model import restore_policy

        return Driver.restore(restore_policy(arrays, header, encoder_module), header["driver"])

    def make_model(self, network: "Driver") -> "DriverModel":
        from optomotor.tasks.driving.model import DriverModel

        return DriverModel(network)

    def evaluate(self, request: ModelRequest) -> Json:
        if request.deterministic is False:
            raise BadInput("A driver always takes its best action, so it cannot be scored with --stochastic.")
        passes = settings.build(EvaluationSettings, {"episodes": request.episodes}).episodes
        with self._open_model(request, request.scoring_seed) as (config, driver, track, stretch):
            from optomotor.tasks.driving.results import describe_track, score_driver

            scores, _ = score_driver(track, driver, config.seed, passes)
            return {
                "task": config.task,
                "seed": config.seed,
                **scores,
                "stretch": stretch,
                **describe_track(track, driver.lane_m),
            }

    def predict(
        self, run: RunFolder, network: "Driver", files: Sequence[str], options: PredictOptions
    ) -> Iterator[Json]:
        from optomotor.tasks.predictions import predict_lines

        return predict_lines(run, self.make_model(network), files, options)

    def table_columns(self, network: "Driver", top: int | None) -> list[str]:
        return ["curvature", *(("steering", "throttle") if any(network.control_maps) else ())]

    def watch(self, request: ModelRequest, path: Path) -> None:
        with self._open_model(request, request.seed) as (config, driver, track, _):
            from optomotor.tasks.driving.videos import write_policy_video

            write_policy_video(path, track, driver, config.seed)

    def preview(self, task: Task, out: Path | None, seed: int | None, changes: Mapping[str, object]) -> Path | None:
        """Draw the recorded path and the horizon over the drive. This is where bad telemetry can be seen."""
        if not self.recognises(task):
            return None
        path = check_output(out or f"{Path(self.task_name(task)).absolute().stem}-path.mp4", ".mp4")
        if any(place.resolve() in (path.resolve(), path.resolve().parent) for place in self.data_paths(task)):
            raise BadInput(f"{path} would lie among the drive's own files. Give --out a place outside the drive.")
        asked = Config().override(changes, seed=seed)
        settings.refuse_unknown(asked.settings, (), "Watching a drive")
        drives = open_drives(task, asked.env, checked=False)

        from optomotor.tasks.driving.videos import write_calibration_video

        write_calibration_video(path, drives if isinstance(drives, list) else [drives.recording(asked.seed)])
        return path

    def signature(self, network: "Driver") -> "Signature":
        from optomotor.tasks.driving.model import driver_signature

        return driver_signature(network)

    def figures(self, run: RunRecord) -> Figures:
        from optomotor.tasks.driving.page import make_figures

        return make_figures(run)

    def describe_score(self, result: Json) -> str:
        if result["score"] is None:
            text = "There is no score, since the whole drive was trained on."
        else:
            where = f"{result['km']:.1f} km ({result['stretch']}), mean offset {result['mean_offset_m']:.2f} m"
            text = f"{self.metric} {format_score(result)} over {where}"
            if "straight" in result:
                text += f"\n{format_number(result['straight'])} interventions a km with the wheel held straight"
            if result.get("road") == "laps":
                text += "\nThe test blocks look like further laps of the track that was trained on, not new road."
        if "trained" in result:
            text += (
                f"\n{format_number(result['trained']['score'])} interventions a km on the blocks that were trained on"
            )
        return text

    def describe_prediction(self, line: Json) -> str:
        controls = f", steering {line['steering']:+.3f}, throttle {line['throttle']:.3f}" if "steering" in line else ""
        return f"curvature {line['curvature']:+.5f}{controls}"

    def listing(self) -> Listing:
        from optomotor.data.drives.camera import Calibration
        from optomotor.tasks.driving.simulator.road import Road

        calibration = [{**each, "name": f"env.{each['name']}"} for each in settings.describe(Calibration)]
        entries = {
            "tasks": {ROAD: settings.describe_class(Road)},
            "drive_settings": settings.describe(DrivingSettings) + calibration,
        }
        return Listing(entries, {"drive_settings": "SETTINGS OF ANY RUN ON A DRIVE"})

    @contextlib.contextmanager
    def _open_model(self, request: ModelRequest, seed: int | None) -> Iterator[tuple[Config, "Driver", "Track", str]]:
        """Give the track's name too. The run's env.* settings hold for its own drive, and not for another."""
        config, folder, task = request.config, request.folder, request.task
        asked = Config().override(request.settings)
        settings.refuse_unknown(asked.settings, settings.names_in(ScoringSettings), "Scoring a driver")
        is_own = task is None or self._is_own_drive(task, config, folder)
        options = {**config.env, **asked.env} if is_own else asked.env
        drives = open_drives(task or self.saved_task(config, folder), options, _refines(config))
        config = config.override(seed=seed, task=task and self.task_name(task))

        from optomotor.compiling import jax_session
        from optomotor.tasks.driving.results import choose_track

        with jax_session():
            driver = load_network(folder, request.encoder_module, self.name)
            scoring = settings.build(ScoringSettings, asked.settings)
            yield config, driver, *choose_track(folder, config, driver, drives, scoring, is_own)

    def _is_own_drive(self, task: Task, config: Config, run: RunFolder) -> bool:
        recorded = [Path(root).resolve() for root in (read_json(run.splits) or {}).get("roots") or ()]
        named = [path.resolve() for path in task.read(drive_paths)]
        return self.task_name(task) == config.task or (bool(named) and named == recorded)


def _refines(config: Config) -> bool:
    return settings.build(DrivingSettings, config.settings).refine
