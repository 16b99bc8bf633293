"""Groups of images that are copies or near-copies of one another, such as a burst from a camera."""

import zlib
from collections.abc import Iterator

import numpy as np

SIDE = 8
LIKENESS = (0.9, 0.96, 0.99, 0.999)
"""2a·b / (a² + b²) of two thumbnails, less the set's mean. The loosest that leaves enough groups is used."""
ALL_PAIRS = 8192
"""In a larger set, only the tighter likenesses are tried, within cells of similar images."""
CELL = 512


def copy_groups(store: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """A number for each of `store[ids]`, which near-copies share."""
    sketches = np.concatenate([_thumbnails(store[ids[i : i + CELL]]) for i in range(0, len(ids), CELL)])
    sketches -= sketches.mean(0)
    small = len(ids) <= ALL_PAIRS
    cells = [np.arange(len(ids))] if small else list(_cells(sketches, np.arange(len(ids))))
    for likeness in LIKENESS if small else LIKENESS[2:]:
        groups = _joined(len(ids), [cell[_alike(sketches[cell], likeness)] for cell in cells])
        # Where a class is one scene from a fixed camera, being alike is no sign of being a copy.
        sizes = np.bincount(groups)[groups]
        if (sizes <= np.maximum(np.bincount(labels + 1)[labels + 1] / 3, 2)).all():
            return groups
    return np.unique([zlib.crc32(store[i].tobytes()) for i in ids], return_inverse=True)[1]


def _thumbnails(images: np.ndarray) -> np.ndarray:
    count, height, width, channels = images.shape
    rows, columns = (np.eye(SIDE, dtype=np.float32)[np.arange(n) * SIDE // n].T for n in (height, width))
    narrow = (rows @ images.reshape(count, height, -1).astype(np.float32)).reshape(-1, width, channels)
    return (narrow.swapaxes(1, 2).reshape(-1, width) @ columns.T).reshape(count, -1)


def _cells(sketches: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """Halve the set along the direction in which it varies most, again and again."""
    if len(members) <= CELL:
        yield members
        return
    sample = sketches[members[:: len(members) // 64]]
    direction = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][0]
    along = sketches[members] @ direction
    lower = along <= np.median(along)
    lower = np.arange(len(members)) % 2 == 0 if lower.all() else lower
    yield from _cells(sketches, members[lower])
    yield from _cells(sketches, members[~lower])


def _alike(sketches: np.ndarray, likeness: float) -> np.ndarray:
    """Pairs of rows, as an array of shape (2, pairs). Of a row's many likes, a few are enough to join them."""
    half, pairs = likeness * np.square(sketches).sum(1) / 2, []
    for start in range(0, len(sketches), CELL):
        close = sketches[start : start + CELL] @ sketches.T - half >= half[start : start + CELL, None]
        first, second = np.divmod(np.flatnonzero(close), len(sketches))
        few = np.arange(len(first)) - np.searchsorted(first, first) < 32
        pairs.append(np.stack([first[few] + start, second[few]]))
    return np.concatenate(pairs, 1)


def _joined(count: int, pairs: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    first, second = np.concatenate(pairs, 1)
    return csgraph.connected_components(coo_array((np.ones(len(first)), (first, second)), (count, count)), False)[1]
