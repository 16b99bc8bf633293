"""Which images train, which guide choices and which are kept for the score."""

import dataclasses
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from optomotor.data.collection import NO_LABEL, Collection, Split
from optomotor.data.copies import copy_groups
from optomotor.errors import BadInput
from optomotor.settings import setting

UNUSED = -1
MOST_HELD = {Split.VALIDATION: 5000, Split.TEST: 10_000}
PROBES = 16


@dataclasses.dataclass(frozen=True)
class Splitting:
    holdout: float = setting(0.15, "The share kept for the score, if there is no test split. 0 trains on all.", 0, 0.9)
    validation: float = setting(None, "The share for checks, if there is no such split. 0 trains on it too.", 0, 0.9)
    labels: int | None = setting(None, "Use only this many labels. The other training images are unlabelled.", 1, 10**9)


def made_splits(found: Collection, store: np.ndarray, usable: np.ndarray, asked: Splitting, seed: int) -> np.ndarray:
    """Each image's split. The user's own are kept, and if they held out only one, that is the test."""
    splits = found.splits.copy()
    if not (splits[usable] == Split.TRAIN).any():
        splits[:] = Split.TRAIN
    if not (splits[usable] == Split.TEST).any():
        splits[splits == Split.VALIDATION] = Split.TEST
    shares = {Split.TEST: asked.holdout, Split.VALIDATION: asked.validation}
    splits[np.isin(splits, [split for split, share in shares.items() if not share])] = Split.TRAIN
    splits[~usable] = UNUSED
    missing = {split: share for split, share in shares.items() if share and not (splits == split).any()}
    if not missing:
        return splits

    strata, pool = _strata(found), np.flatnonzero(splits == Split.TRAIN)
    groups = copy_groups(store, pool, strata[pool])
    _, leaders, sizes = np.unique(groups, return_index=True, return_counts=True)
    placed, kinds, rng = np.full(len(sizes), Split.TRAIN), strata[pool[leaders]], np.random.default_rng([seed, 2])
    for stratum in np.unique(kinds):
        if stratum == NO_LABEL and found.classes and not found.boxes:
            continue
        left = rng.permutation(np.flatnonzero(kinds == stratum))
        total = sizes[left].sum()
        for split, share in missing.items():
            wanted = total * min(share, MOST_HELD[split] / len(pool))
            count = min(max(np.searchsorted(sizes[left].cumsum() - sizes[left] / 2, wanted), 1), len(left) - 1)
            placed[left[:count]], left = split, left[count:]
    splits[pool] = placed[groups]
    if not (splits == Split.TEST).any() and asked.holdout:
        raise BadInput("There are too few different images to keep any for the score. Add more, or --set holdout=0.")
    return splits


def _strata(found: Collection) -> np.ndarray:
    """An image with boxes counts for the rarest class in it."""
    if not found.boxes:
        return found.labels
    counts = np.bincount(np.concatenate([boxes.labels for boxes in found.boxes]), minlength=len(found.classes))
    return np.array([min(boxes.labels, key=counts.__getitem__, default=NO_LABEL) for boxes in found.boxes])


def kept_labels(labels: np.ndarray, count: int | None, seed: int) -> np.ndarray:
    """All but `count` of them become NO_LABEL. The classes take turns, so each keeps about as many."""
    order = np.random.default_rng([seed, 3]).permutation(np.flatnonzero(labels != NO_LABEL))
    if count is None or count >= len(order):
        return labels
    order = order[np.argsort(labels[order], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    kept, chosen = np.full_like(labels, NO_LABEL), order[np.argsort(turn, kind="stable")[:count]]
    kept[chosen] = labels[chosen]
    return kept


def remembered(found: Collection, splits: np.ndarray) -> dict[str, Any]:
    """For splits.json: the names in each split, and checksums of a few images by which the set is known again."""
    names = {split.name.lower(): [found.names[i] for i in np.flatnonzero(splits == split).tolist()] for split in Split}
    used = np.flatnonzero(splits != UNUSED)
    probes = {found.names[i]: _checksum(found.pictures[i]) for i in used[:: len(used) // PROBES + 1]}
    ids = {"class_ids": found.class_ids, "image_ids": dict(zip(found.names, found.image_ids, strict=False))}
    return {"probes": probes, **names, **ids}


def recalled(found: Collection, memory: dict[str, Any]) -> np.ndarray | None:
    """The remembered split of each image, or None if this is another set. Images added since are UNUSED."""
    index = {name: i for i, name in enumerate(found.names)}
    same = [_checksum(found.pictures[index[name]]) == crc for name, crc in memory["probes"].items() if name in index]
    if sum(same) <= len(same) / 2:
        return None
    splits = np.full(len(index), UNUSED)
    for split in Split:
        splits[[index[name] for name in memory[split.name.lower()] if name in index]] = split
    return splits


def _checksum(picture: Any) -> int:
    if isinstance(picture, Path):
        return zlib.crc32(picture.read_bytes()) if picture.is_file() else 0
    return zlib.crc32(picture.tobytes())
