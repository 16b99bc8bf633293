"""The splits of a run on images: made for a new run, found again for `resume`, and described for the user."""

import collections
import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from optomotor.data import splits
from optomotor.data.dataset import Dataset, Subset
from optomotor.data.fingerprints import NO_MATCH, Fingerprints
from optomotor.data.image_set import NO_LABEL, ImageSet, Split
from optomotor.data.notes import Note, count_notes, make_notes
from optomotor.data.pictures import ImageShape
from optomotor.errors import BadInput
from optomotor.jsontypes import Json
from optomotor.tasks.images.provenance import Pixels, read_fingerprints, write_fingerprints
from optomotor.training.folder import RunFolder, damaged_if_unreadable, read_json, write_text

SHOWN_CLASSES = 8


@dataclasses.dataclass(frozen=True)
class Selection:
    """The images that a run uses."""

    found: ImageSet
    ids: np.ndarray
    """Rows of `found`, in the order of the run's own fingerprints."""
    records: Sequence[Fingerprints]
    """The run's own, and then its encoder's."""
    notes: Sequence[Note]
    skipped: Mapping[str, str]
    """Why each unreadable image is."""

    @property
    def splits(self) -> np.ndarray:
        given = np.full(len(self.found.names), splits.UNUSED)
        given[self.ids] = self.records[0].splits
        return given

    def decoded_as(self, pixels: Pixels, frame: ImageShape) -> "Selection":
        own = dataclasses.replace(self.records[0], frame=frame)
        own = dataclasses.replace(own, thumbnails=pixels.thumbnails_like(own, self.ids))
        return dataclasses.replace(self, records=[own, *self.records[1:]])

    def dataset(self, store: np.ndarray) -> Dataset:
        members = (self.ids[self.records[0].splits == split] for split in Split)
        train, validation, test = (Subset(self.found, store, ids, self.found.labels[ids]) for ids in members)
        return Dataset(train, validation, test, self.found.classes, self.records[0].keep_shape)

    def checksum(self, thumbnails: np.ndarray) -> int:
        """Of the pixels and the labels, so that a resume can tell whether they have changed."""
        boxes = (part for i in self.ids for part in self.found.boxes[i]) if self.found.boxes else ()
        total = 0
        for array in (thumbnails[self.ids], self.found.labels[self.ids], *boxes):
            total = zlib.crc32(np.asarray(array, np.float32 if array.dtype != np.uint8 else None).tobytes(), total)
        return total

    def write(self, folder: RunFolder) -> None:
        if not folder.fingerprints.exists():
            write_fingerprints(folder, self.records)
        if not folder.splits.exists():
            recorded = {"root": self.found.origin and str(self.found.origin), "classes": self.found.classes}
            recorded |= {"skipped": self.skipped, "notes": self.notes}  # type: ignore[dict-item]
            write_text(folder.splits, json.dumps(recorded | splits.describe_splits(self.found, self.ids, self.splits)))


def select(
    pixels: Pixels,
    frame: ImageShape,
    keep_shape: bool,
    upstream: Sequence[Fingerprints] | None,
    asked: splits.SplitSettings,
    seed: int,
    keep_splits: bool,
) -> Selection:
    """For a new run. `upstream` is what its encoder has seen, or None if that is unknown.

    With `keep_splits`, an image that the first of those runs used stays in the split that it had there.
    """
    found, every = pixels.found, np.arange(len(pixels.found.names))
    store, thumbnails = pixels.read(every, frame, keep_shape, found.pixel_range)
    latest = pixels.latest_splits(upstream or (), every)
    latest[list(pixels.skipped)] = splits.UNUSED
    former = None
    if keep_splits and upstream:
        matches = upstream[0].match(pixels.thumbnails_like(upstream[0], every))
        former = np.where(matches == NO_MATCH, splits.UNUSED, upstream[0].splits[matches])
    given, left_out = splits.make_splits(found, store, thumbnails, latest, asked, seed, former)
    ids = np.concatenate([np.flatnonzero(given == split) for split in Split])
    notes = [*found.notes, *unread_notes(found), *left_out]
    if keep_splits and upstream and (absent := len(upstream[0].splits) - len(set(matches) - {NO_MATCH})):
        text = (
            f"Images of the run that this one starts from that are not in this set, and may be forgotten: {absent:,}."
        )
        notes.append(Note("absent", absent, text))
    if upstream is None:
        text = "The encoder's own images are gone, and its run is from before fingerprints: no overlap was sought."
        notes.append(Note("unchecked_encoder", 1, text))
    if found.pixel_range:
        text = "Pixel values from {:g} to {:g} were stretched from black to white.".format(*found.pixel_range)
        notes.append(Note("stretched", len(ids), text))
    own = Fingerprints(thumbnails[ids], given[ids], frame, keep_shape, found.pixel_range)
    skipped = {found.names[index]: reason for index, reason in sorted(pixels.skipped.items())}
    return Selection(found, ids, [own, *(upstream or ())], notes, skipped)


def reselect(pixels: Pixels, frame: ImageShape, keep_shape: bool, run: RunFolder, with_classes: bool) -> Selection:
    """For `resume`: the run's own images, whatever they are called now. Those added since are left out."""
    found, recorded = pixels.found, read_json(run.splits) or {}
    if not (records := read_fingerprints(run, frame, keep_shape, pixels)):
        raise BadInput(f"These are not the images that {run.path} was trained on, and it can resume on no others.")
    with damaged_if_unreadable(run.splits):
        names = [name for split in Split for name in recorded.get(split.name.lower(), ())]
        ids = find_again(pixels, records[0], recorded, np.arange(len(records[0].splits)))
        if (ids == NO_MATCH).mean() > 0.5:
            raise BadInput(f"These are not the images that {run.path} was trained on, and it can resume on no others.")
        if len(gone := np.flatnonzero(ids == NO_MATCH)):
            example = f", such as {names[gone[0]]}" if names else ""
            raise BadInput(
                f"{len(gone):,} of the run's images are gone, changed or unreadable{example}. "
                "Put them back, or train anew."
            )
        notes, skipped = [Note(*each) for each in recorded.get("notes", found.notes)], dict(recorded.get("skipped", {}))
        classes = tuple(recorded.get("classes", found.classes))
    notes += added_notes(found, ids, classes, recorded)
    return Selection(found.relabel(classes, ids) if with_classes else found, ids, records, notes, skipped)


def find_again(pixels: Pixels, own: Fingerprints, recorded: Json, rows: np.ndarray) -> np.ndarray:
    """For each of those `rows` of a run's fingerprints, which image of the set it is, or NO_MATCH.

    An image that has its old name and its old pixels is found at once. Only the others are searched for.
    """
    found = pixels.found
    by_name = splits.find_recorded_rows(found, recorded) if recorded else np.zeros(0, int)
    ids = by_name[rows] if len(by_name) == len(own.splits) else np.full(len(rows), NO_MATCH)
    named = np.flatnonzero(ids != NO_MATCH)
    changed = (pixels.thumbnails_like(own, ids[named]) != own.thumbnails[rows[named]]).any(1)
    ids[named[changed | np.isin(ids[named], list(pixels.skipped))]] = NO_MATCH
    if (lost := np.flatnonzero(ids == NO_MATCH)).size:
        others = np.setdiff1d(np.arange(len(found.names)), ids)
        thumbnails = pixels.thumbnails_like(own, others)
        readable = ~np.isin(others, list(pixels.skipped))
        ids[lost] = own.claim(rows[lost], thumbnails[readable], others[readable])
    return ids


def added_notes(found: ImageSet, used: np.ndarray, classes: Sequence[str], recorded: Json) -> list[Note]:
    """On the images and the classes that a run's set has gained since it began."""
    known = {name.casefold() for name in classes}
    new_classes = [name for name in found.classes if name.casefold() not in known]
    was_left_out = {*recorded.get("skipped", ()), *recorded.get("left_out", ())}
    added = [
        name for name in found.names_of(np.setdiff1d(np.arange(len(found.names)), used)) if name not in was_left_out
    ]
    return [
        *make_notes("added", "Images left out, as they were added after the run began", added),
        *make_notes(
            "added_classes", "Classes left out, as the model does not have them; train anew to learn", new_classes
        ),
    ]


def unread_notes(found: ImageSet) -> list[Note]:
    by_kind = collections.defaultdict(list)
    for file, kind in found.unread:
        by_kind[kind].append(file)
    return [
        each for kind, files in by_kind.items() for each in make_notes("unread_files", f"Not read, as {kind}", files)
    ]


def summarise_data(parts: Mapping[str, Subset], notes: Sequence[Note]) -> Json:
    """The result's keys on what was read: `data`, and a count for each kind of note."""
    found = next(iter(parts.values())).found
    counts = {name: {"images": len(part), "classes": _class_counts(part)} for name, part in parts.items()}
    return {**count_notes(notes), "data": {"format": found.format, "splits": counts, "notes": [x.text for x in notes]}}


def describe_data(data: Json, with_boxes: bool) -> Iterator[str]:
    unit = "boxes of " if with_boxes else ""
    for name, split in data["splits"].items():
        classes = [f"{label}: {count:,}" for label, count in split["classes"].items()]
        if len(classes) > SHOWN_CLASSES:
            classes[SHOWN_CLASSES - 1 :] = [f"and {len(classes) - SHOWN_CLASSES + 1:,} more classes"]
        yield f"  {name}: {split['images']:,} images" + f" ({unit}{'; '.join(classes)})" * bool(classes)
    yield from (f"  {text}" for text in data["notes"])


def _class_counts(part: Subset) -> dict[str, int]:
    """Of images, or in a set with boxes of those."""
    found = part.found
    labels = np.concatenate([part.labels, *(found.boxes[i].labels for i in part.ids if found.boxes)])
    counts = np.bincount(labels[labels != NO_LABEL], minlength=len(found.classes))
    return dict(zip(found.classes, counts.tolist(), strict=True))
