"""Which images a run has seen, its encoder's included, so that none of them is ever scored.

The run folder keeps their fingerprints: the run's own, and then those of each run that it descends from.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from optomotor import registry
from optomotor.data import splits
from optomotor.data.dataset import decode_images
from optomotor.data.discovery import find_images
from optomotor.data.fingerprints import NO_MATCH, SIDE, Fingerprints, compute_thumbnails
from optomotor.data.image_set import ImageSet, Split
from optomotor.data.pictures import ImageShape, PixelRange
from optomotor.data.shapes import BUILT_IN
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.training.folder import RunFolder, damaged_if_unreadable, read_arrays, read_json, write_arrays


class Pixels:
    """A set's images as they are decoded. Each is decoded once for each way of decoding that is asked for."""

    def __init__(self, found: ImageSet) -> None:
        self.found, self.skipped = found, dict[int, str]()
        self._decoded: dict[object, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}

    def read(
        self, ids: np.ndarray, frame: ImageShape, keep_shape: bool, pixel_range: PixelRange | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The pixels and the fingerprints, with a row for every image of the set. Those of `ids` are filled in."""
        count, way = len(self.found.names), (tuple(frame), keep_shape, pixel_range)
        store, thumbnails, done = self._decoded.get(way) or (None, np.zeros((count, SIDE**2), np.uint8), ids[:0])
        if len(new := np.setdiff1d(ids, done)) or store is None:
            found = self.found.with_range(pixel_range)
            store, skipped = decode_images(found, frame, new, keep_shape, store)
            thumbnails[new] = compute_thumbnails(store, new)
            self.skipped |= skipped
        self._decoded[way] = store, thumbnails, np.union1d(done, ids)
        return store, thumbnails

    def keep_only(self, frame: ImageShape) -> None:
        """Free the images that were decoded to other sizes."""
        self._decoded = {way: decoded for way, decoded in self._decoded.items() if decoded[0].shape[1:] == tuple(frame)}

    def thumbnails_like(self, record: Fingerprints, ids: np.ndarray) -> np.ndarray:
        return self.read(ids, record.frame, record.keep_shape, record.pixel_range)[1][ids]

    def readable(self, ids: np.ndarray) -> np.ndarray:
        return ids[~np.isin(ids, list(self.skipped))]

    def latest_splits(self, records: Sequence[Fingerprints], ids: np.ndarray) -> np.ndarray:
        """The latest split that each may be in: TRAIN if a run learnt from it, VALIDATION if one chose by it."""
        latest = np.full(len(ids), Split.TEST)
        for record in records:
            matches = record.match(self.thumbnails_like(record, ids))
            latest = np.minimum(latest, np.where(matches == NO_MATCH, Split.TEST, record.splits[matches]))
        return latest


def write_fingerprints(folder: RunFolder, records: Sequence[Fingerprints]) -> None:
    arrays = {f"{i}.thumbnails": each.thumbnails for i, each in enumerate(records)}
    arrays |= {f"{i}.splits": each.splits.astype(np.int8) for i, each in enumerate(records)}
    ways = [{"frame": x.frame, "keep_shape": x.keep_shape, "pixel_range": x.pixel_range} for x in records]
    write_arrays(folder.fingerprints, arrays, {"runs": ways})


def read_fingerprints(
    folder: RunFolder, frame: ImageShape, keep_shape: bool, pixels: Pixels | None
) -> list[Fingerprints]:
    """The run's own first. Empty if they are lost. `frame` is its model's, and `pixels` may be the run's set."""
    if not folder.fingerprints.exists():
        return _from_splits_file(folder, frame, keep_shape, pixels)
    arrays, facts = read_arrays(folder.fingerprints)
    with damaged_if_unreadable(folder.fingerprints):
        return [
            Fingerprints(
                arrays[f"{i}.thumbnails"].reshape(len(arrays[f"{i}.splits"]), SIDE**2),
                arrays[f"{i}.splits"],
                tuple(way["frame"]),
                bool(way["keep_shape"]),
                way["pixel_range"] and tuple(way["pixel_range"]),
            )
            for i, way in enumerate(facts["runs"])
        ]


def encoder_fingerprints(source: str | None, frame: ImageShape, pixels: Pixels | None) -> list[Fingerprints] | None:
    """Those of the run that `--encoder` names, whose model takes `frame`. None if it is not known what that saw."""
    if not source or source.startswith("python:"):
        return []
    run = RunFolder(Path(source).parent if Path(source).is_file() else source)
    if not (run.fingerprints.exists() or run.splits.exists()):
        raise BadInput(
            f"{source} has no {run.fingerprints.name} beside its model, so the images that it learnt from are unknown "
            "and could be scored. Name its whole run folder, or do without a score: --set holdout=0."
        )
    return read_fingerprints(run, frame, registry.get_kind(run.read_config().kind).keeps_aspect, pixels) or None


def _from_splits_file(
    folder: RunFolder, frame: ImageShape, keep_shape: bool, pixels: Pixels | None
) -> list[Fingerprints]:
    """Up to 0.3.0 a run kept only its images' names, with checksums of a few. Its set must be found again."""
    if not (recorded := read_json(folder.splits)):
        return []
    with damaged_if_unreadable(folder.splits):
        recorded_splits = np.repeat([*Split], [len(recorded[split.name.lower()]) for split in Split])
        rows = None if pixels is None else _rows_by_name(pixels.found, recorded)
        task = str(folder.read_config().task)
        place = recorded["root"] or (task if task.lower() in BUILT_IN else None)
        if rows is None and place and (not recorded["root"] or Path(place).exists()):
            original = Pixels(find_images(place))
            if (rows := _rows_by_name(original.found, recorded)) is not None:
                pixels = original
        if pixels is None or rows is None:
            _refuse_if_renamed(pixels, recorded, folder)
            return []
    there = rows >= 0
    thumbnails = np.zeros((len(rows), SIDE**2), np.uint8)
    thumbnails[there] = pixels.read(rows[there], frame, keep_shape, None)[1][rows[there]]
    return [Fingerprints(thumbnails, recorded_splits, frame, keep_shape)]


def _rows_by_name(found: ImageSet, recorded: Json) -> np.ndarray | None:
    """None for another set. Files that were saved again, in any format, are known by their names alone."""
    rows, index = splits.find_recorded_rows(found, recorded), {name: i for i, name in enumerate(found.names)}
    probes = recorded.get("probes", {})
    same = [splits.checksum(found.pictures[index[name]]) == crc for name, crc in probes.items() if name in index]
    if sum(same) > len(same) / 2:
        return rows
    if not isinstance(found.pictures[0], Path):
        return None
    stems = {name.rpartition(".")[0]: i for name, i in index.items()}
    rows = np.array(
        [stems.get(name.rpartition(".")[0], -1) for split in Split for name in recorded[split.name.lower()]]
    )
    return rows if (rows >= 0).all() and str(found.origin) == recorded["root"] else None


def _refuse_if_renamed(pixels: Pixels | None, recorded: Json, folder: RunFolder) -> None:
    probes = set(recorded.get("probes", {}).values())
    if pixels and any(splits.checksum(picture) in probes for picture in pixels.found.pictures):
        raise BadInput(
            f"Some of these images are those of {folder.path} under other names. That run is from before fingerprints "
            "were kept, so which of them it learnt from is unknown. Give them their old names and folders."
        )
