"""Divides images into the training, validation and test splits."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from optomotor.data.copies import copies_of, group_near_duplicates
from optomotor.data.image_set import NO_LABEL, ImageSet, Split
from optomotor.data.notes import Note, make_notes
from optomotor.data.pictures import Picture, as_bytes
from optomotor.errors import BadInput
from optomotor.settings import setting

UNUSED = -1
MAX_HELD_OUT = {Split.VALIDATION: 5000, Split.TEST: 10_000}


@dataclasses.dataclass(frozen=True)
class SplitSettings:
    holdout: float = setting(0.15, "The share kept for the score, if there is no test split. 0 trains on all.", 0, 0.9)
    validation: float = setting(None, "The share for checks, if there is no such split. 0 trains on it too.", 0, 0.9)
    labels: int | None = setting(None, "Use only this many labels. The other training images are unlabelled.", 1, 10**9)


def make_splits(
    image_set: ImageSet,
    store: np.ndarray,
    thumbnails: np.ndarray,
    latest: np.ndarray,
    settings: SplitSettings,
    seed: int,
    former: np.ndarray | None = None,
) -> tuple[np.ndarray, list[Note]]:
    """Assign each image to a split, and return the splits with notes on the images that were left out.

    The user's own splits are kept. If they held out only one, it is the test split. `latest` is the last split that
    each image may be in: TRAIN if an encoder was trained on it, and UNUSED if it is unreadable. `former` is the
    split that each had in the run that this one continues, or UNUSED for a new image.
    """
    splits = image_set.splits.copy()
    usable = latest != UNUSED
    if not (splits[usable] == Split.TRAIN).any():
        splits[:] = Split.TRAIN
    if not (splits[usable] == Split.TEST).any():
        splits[splits == Split.VALIDATION] = Split.TEST
    shares = {Split.TEST: settings.holdout, Split.VALIDATION: settings.validation}
    unwanted = [split for split, share in shares.items() if not share]
    splits[np.isin(splits, unwanted)] = Split.TRAIN
    splits[~usable] = UNUSED
    former = np.full(len(splits), UNUSED) if former is None else np.where(np.isin(former, unwanted), UNUSED, former)
    missing = {split: share for split, share in shares.items() if share and not (splits == split).any()}
    was_held_out = usable & (former > splits) & ~np.isin(former, list(missing))
    splits[was_held_out] = former[was_held_out]

    seen = np.flatnonzero(splits > latest)
    splits[seen] = UNUSED
    notes = make_notes(
        "seen_by_encoder", "Held-out images left out, as the encoder has seen them", image_set.names_of(seen)
    )
    for split in (Split.TEST, Split.VALIDATION):
        earlier = np.flatnonzero((splits != UNUSED) & (splits < split))
        copies = copies_of(store, thumbnails, np.flatnonzero(splits == split), earlier)
        splits[copies] = UNUSED
        notes += make_notes(
            "copies", f"Left out, as they are copies of {split.name.lower()} images", image_set.names_of(copies)
        )
    if not (splits == Split.TRAIN).any():
        raise BadInput("Every training image is a copy of a held-out one. Give the splits different images.")

    missing = {split: share for split, share in shares.items() if share and not (splits == split).any()}
    if missing:
        pool = np.flatnonzero(splits == Split.TRAIN)
        splits[pool] = _draw_splits(image_set, store, pool, latest[pool], former[pool], missing, seed)
    if settings.holdout and not (splits == Split.TEST).any():
        if (latest[usable] < Split.TEST).any():
            raise BadInput(
                "The encoder has seen every image that could be kept for the score. Train it with a holdout, "
                "add images that it has not seen, or do without a score: --set holdout=0."
            )
        raise BadInput("There are too few different images to keep any for the score. Add more, or --set holdout=0.")
    return splits, notes


def _draw_splits(
    image_set: ImageSet,
    store: np.ndarray,
    pool: np.ndarray,
    latest: np.ndarray,
    former: np.ndarray,
    shares: dict[Split, float],
    seed: int,
) -> np.ndarray:
    """A stratified split of `pool` in which each group of near-copies stays together.

    An image with a `former` split keeps it, and its new near-copies join it.
    """
    strata = _strata(image_set)[pool]
    rng = np.random.default_rng([seed, 2])
    groups = group_near_duplicates(store, pool, strata)
    _, first_members, sizes = np.unique(groups, return_index=True, return_counts=True)
    group_splits = np.full(len(sizes), Split.TRAIN)
    allowed = np.full(len(sizes), Split.TEST)
    np.minimum.at(allowed, groups, latest)
    is_new = np.bincount(groups, former != UNUSED) == 0
    group_splits[~is_new] = allowed[~is_new]
    for stratum in np.unique(strata[first_members]):
        if stratum == NO_LABEL and image_set.classes and not image_set.boxes:
            continue
        in_stratum = strata[first_members] == stratum
        remaining = rng.permutation(np.flatnonzero(in_stratum & is_new))
        total = sizes[remaining].sum()
        is_large = sizes[remaining] > max(total / 3, 2)
        remaining = remaining[
            np.argsort(is_large, kind="stable")
        ]  # A large burst goes last, so that it stays in training.
        for split, share in shares.items():
            eligible = remaining[allowed[remaining] >= split]
            wanted = total * min(share, MAX_HELD_OUT[split] / len(pool))
            midpoints = sizes[eligible].cumsum() - sizes[eligible] / 2
            # Hold out at least one group, but always leave one for training.
            fewest = int(not (group_splits[in_stratum] == split).any())
            count = max(min(max(np.searchsorted(midpoints, wanted), fewest), len(remaining) - 1), 0)
            group_splits[eligible[:count]] = split
            remaining = remaining[group_splits[remaining] == Split.TRAIN]
    return np.where(former == UNUSED, group_splits[groups], former)


def _strata(image_set: ImageSet) -> np.ndarray:
    """The class by which each image is stratified. For an image with boxes, that is the rarest class in it."""
    if not image_set.boxes:
        return image_set.labels
    counts = np.bincount(np.concatenate([boxes.labels for boxes in image_set.boxes]), minlength=len(image_set.classes))
    return np.array([min(boxes.labels, key=counts.__getitem__, default=NO_LABEL) for boxes in image_set.boxes])


def keep_labels(labels: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """Replace all but `count` labels with NO_LABEL. The classes take turns, so each keeps about as many."""
    order = order_by_turns(labels, np.random.default_rng([seed, 3]))
    if count is None or count >= len(order):
        return labels
    chosen = order[:count]
    kept = np.full_like(labels, NO_LABEL)
    kept[chosen] = labels[chosen]
    return kept


def order_by_turns(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle the labelled rows so that the classes take turns. A rare class then has all its rows near the front."""
    order = rng.permutation(np.flatnonzero(labels != NO_LABEL))
    order = order[np.argsort(labels[order], kind="stable")]
    rank_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    return order[np.argsort(rank_in_class, kind="stable")]


def describe_splits(image_set: ImageSet, ids: np.ndarray, splits: np.ndarray) -> dict[str, object]:
    """Build splits.json: the names in each split in the order of `ids`, the names left out, and COCO's ids."""
    names = {split.name.lower(): image_set.names_of(ids[splits[ids] == split].tolist()) for split in Split}
    names["left_out"] = image_set.names_of(np.flatnonzero(splits == UNUSED).tolist())
    return {
        **names,
        "class_ids": image_set.class_ids,
        "image_ids": dict(zip(image_set.names, image_set.image_ids, strict=False)),
    }


def find_recorded_rows(image_set: ImageSet, memory: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Look up the images that splits.json names, in its order. Each gives its row in the set, or −1 if absent."""
    index = {name: i for i, name in enumerate(image_set.names)}
    return np.array([index.get(name, -1) for split in Split for name in memory[split.name.lower()]], int)


def checksum(picture: Picture) -> int:
    if isinstance(picture, Path):
        return zlib.crc32(picture.read_bytes()) if picture.is_file() else 0
    if isinstance(picture, np.ndarray):
        picture = as_bytes(picture[None], "An image")
    return zlib.crc32(picture.tobytes())
