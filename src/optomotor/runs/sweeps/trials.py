"""One run of a sweep, as a worker makes it: from the start or from its checkpoint, to the end or to a pause."""

import dataclasses
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from optomotor.cluster import Parcel
from optomotor.errors import BadInput, OptomotorError, RunFailed
from optomotor.runs import kinds, opening
from optomotor.runs.config import Config
from optomotor.runs.folder import Folder


class Order(NamedTuple):
    name: str
    config: Config
    pause: float | None = None
    """The share of the budget at which to stop, for a search to say whether it goes on."""


class Outcome(NamedTuple):
    score: float | None = None
    """On validation data, and never the test's."""
    error: str | None = None
    refused: bool = False
    """The error was bad input."""


@dataclasses.dataclass(frozen=True)
class Trials:
    task: Any
    kind: kinds.Kind

    def __call__(self, order: Order, path: Path) -> Outcome:
        try:
            return Outcome(self._trained(order, Folder(path)))
        except OptomotorError as error:
            return Outcome(error=str(error), refused=isinstance(error, BadInput))
        except Exception as error:
            return Outcome(error=str(RunFailed.caused_by("It failed", error)))

    def _trained(self, order: Order, folder: Folder) -> float | None:
        started, resumed = time.perf_counter(), folder.config.exists()
        config = folder.read_config() if resumed else order.config
        with opening.planned(self.task, self.kind, config, None, folder if resumed else None, True) as plan:
            from optomotor.runs.training import Loop, train_and_report, train_until

            with folder.locked() if resumed else folder.created(plan.config, plan.splits):
                loop = Loop(plan.job, plan.config, started)
                loop.restore(folder)
                if order.pause:
                    return train_until(loop, folder, order.pause)
                result = train_and_report(loop, plan, folder, quiet=True, resumed=False)
        if result.get("validation") is None:
            raise BadInput("A sweep chooses on validation scores, and this run has none. Raise validation.")
        return result["validation"]


@dataclasses.dataclass(frozen=True)
class Luggage:
    """What a worker with no shared disk needs of the caller's files."""

    task: Any
    """As it was given, or a function that makes the environment from the user's own code."""
    kind: kinds.Kind
    data: Parcel | None
    places: list[str]
    """Of the task, within `data`."""
    encoder: Parcel | None

    @staticmethod
    def packed(task: Any, kind: kinds.Kind, config: Config) -> "Luggage":
        from optomotor.data.listing import walk
        from optomotor.runs.driving.tasks import is_road, paths_of
        from optomotor.worlds.tasks import portable

        lender = config.encoder and Path(config.encoder)
        model = lender and (lender if lender.is_file() else Folder(lender).model)
        encoder = Parcel.of(model.parent, [model]) if model else None
        named = isinstance(task, str | os.PathLike) and str(task).lower() not in kinds.BUILT_IN_IMAGES
        paths = (
            [] if is_road(task) else paths_of(task) if kind == "drive" else [Path(task).expanduser()] if named else []
        )
        if kind == "world" or not paths:
            return Luggage(portable(task), kind, None, [], encoder)
        # A file may need those beside it: a video its track, annotations their images.
        paths = [path.absolute() for path in paths]
        folders = {path if path.is_dir() or path.suffix.lower() == ".npz" else path.parent for path in paths}
        root = Path(os.path.commonpath([path.parent for path in folders]))
        files = [file for each in sorted(folders) for file in (walk(each) if each.is_dir() else [each])]
        return Luggage(None, kind, Parcel.of(root, files), [str(path.relative_to(root)) for path in paths], encoder)


def far_away(luggage: Luggage, order: Order, begun: Parcel) -> tuple[Outcome, Parcel]:
    """On a cluster's worker: the run's folder comes as a parcel, and goes back as one."""
    os.environ.setdefault("OPTOMOTOR_CORES", "1")
    os.environ.setdefault("PJRT_NPROC", "1")
    task = luggage.task
    if luggage.data:
        places = [luggage.data.unpacked() / place for place in luggage.places]
        task = places if luggage.kind == "drive" else places[0]
    if luggage.encoder:
        model = luggage.encoder.unpacked() / next(iter(luggage.encoder.files))
        order = order._replace(config=dataclasses.replace(order.config, encoder=str(model)))
    with tempfile.TemporaryDirectory(prefix="optomotor-") as scratch:
        begun.write(path := Path(scratch, order.name))
        return Trials(task, luggage.kind)(order, path), Parcel.of(path, path.rglob("[!.]*"))
