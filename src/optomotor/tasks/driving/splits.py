"""Divides drives into blocks for training, validation and testing, and tells whether the test blocks are new road."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.ndimage import uniform_filter

from optomotor.data.drives.drive import Drive
from optomotor.data.drives.route import MIN_SEGMENT_METRES
from optomotor.errors import BadInput
from optomotor.tasks.driving.settings import DrivingSettings

PARTS = "training", "validation", "test"
GAP_METRES = 40.0
"""This much is left out beside a held-out block, so that neither part's frames look far into the other."""
BLOCK_METRES = 100.0
MOST_BLOCKS = 10
SAME_PLACE = 0.55
"""Two runs of thumbnails show the same place if they correlate at least this well."""
COMPARED_FRAMES = 4000
RUN_METRES = np.arange(0, 10, 2)


def usual_blocks(drives: Sequence[Drive], holdout: float) -> int:
    held_out = holdout * float(np.median([drive.length for drive in drives]))
    return int(np.clip(round(held_out / BLOCK_METRES), 2, MOST_BLOCKS))


def split_drives(drives: Sequence[Drive], asked: DrivingSettings) -> dict[str, list[Drive]]:
    """Give each part of the drives that has a share. Lengths are in lanes."""
    shares = 1 - asked.holdout - asked.validation, asked.validation, asked.holdout
    parts = {}
    for part, name in enumerate(PARTS):
        if shares[part] > 1e-9:
            cut = [drive.cut(_spans(part, drive.length, asked)) for drive in drives]
            parts[name] = [drive for drive in cut if drive.stretches]
            if sum(drive.length for drive in parts[name]) < MIN_SEGMENT_METRES / 2:
                raise BadInput(
                    f"The drive is {asked.lane * sum(drive.length for drive in drives):,.0f} m long, which leaves too "
                    f"little for {name}. Record more, or set fewer blocks, or set holdout=0 and validation=0."
                )
    return parts


def _spans(part: int, length: float, asked: DrivingSettings) -> list[tuple[float, float]]:
    """The drive is `blocks` equal periods, each with training, validation and test in turn. `fold` rotates them."""
    ends = np.array([1 - asked.holdout - asked.validation, 1 - asked.holdout, 1])
    shift = asked.fold * asked.holdout % 1
    edges = (np.arange(-1, asked.blocks + 1)[:, None] + ends - shift).ravel().clip(0, asked.blocks)
    pieces = itertools.pairwise(np.unique(edges.round(9)))
    runs = itertools.groupby(pieces, lambda piece: int(np.searchsorted(ends, (sum(piece) / 2 + shift) % 1)))
    spans = [(owner, np.ravel(list(run)) * length / asked.blocks) for owner, run in runs]
    gap = min(GAP_METRES, 0.04 * length, 0.16 * length / asked.blocks)
    if PARTS[part] == "validation":  # Its blocks are short.
        gap = min(gap, 0.4 * asked.validation * length / asked.blocks)

    def gives_way(neighbour: int) -> bool:
        return 0 <= neighbour < len(spans) and spans[neighbour][0] > part

    return [
        (span[0] + gap * gives_way(number - 1), span[-1] - gap * gives_way(number + 1))
        for number, (owner, span) in enumerate(spans)
        if owner == part
    ]


def share_seen_before(test: Sequence[Drive], training: Sequence[Drive]) -> float:
    """Estimate the share of `test` that the training blocks pass too, on another lap or another day.

    As in SeqSLAM (Milford and Wyeth 2012), a place is a short run of tiny frames, each with its contrast normalised.
    """
    seen, tested = _describe_places(training), _describe_places(test)
    if not (len(seen) and len(tested)):
        return 0.0
    usual = seen.mean(0)  # Every frame shows a road under a sky.
    seen, tested = (_normalise(places - usual) for places in (seen, tested))
    return float(np.mean((tested @ seen.T).max(1) > SAME_PLACE))


def _describe_places(drives: Sequence[Drive]) -> np.ndarray:
    spacing = max(0.5, sum(drive.length for drive in drives) / COMPARED_FRAMES)
    places = []
    for drive in drives:
        if not drive.thumbnails:
            continue
        frames, pixels = drive.thumbnails
        for segment in drive.stretches:
            runs = np.arange(segment.distances[0], segment.distances[-1], spacing)[:, None] + RUN_METRES
            numbers = np.interp(runs, segment.distances, segment.frames)
            thumbnails = np.log(pixels[np.searchsorted(frames, numbers).clip(max=len(frames) - 1)] + np.float32(16))
            detail = thumbnails - uniform_filter(thumbnails, (1, 1, 5, 5))
            places.append(_normalise(np.tanh(10 * detail).reshape(len(runs), -1)))
    return np.concatenate(places) if places else np.zeros((0, 1))


def _normalise(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-9)
