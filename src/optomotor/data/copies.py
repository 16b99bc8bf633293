"""Groups of images that are copies or near-copies of one another, such as a burst from a camera."""

import zlib
from collections.abc import Iterator

import numpy as np

from optomotor.data.fingerprints import area_weights, close_pairs, match_tolerance
from optomotor.data.pictures import PADDING

SIDE = 8
SIMILARITY_THRESHOLDS = (0.9, 0.96, 0.99, 0.999)
"""The similarity of two thumbnails is 2a·b / (a² + b²), after the mean of the set is subtracted from both.

A group that comes out too large at one threshold is divided again at the next.
"""
MAX_EXHAUSTIVE = 8192
"""In a set larger than this, only the two strictest thresholds are tried, and only within cells of similar images."""
CELL_SIZE = 512
CHUNK_VALUES = 2**21
"""How many pixel values are held as floats at once."""
MAX_BURST_DEVIATION = 6.0
"""The frames of a burst differ from their mean by at most this many grey levels, as a root mean square."""
SAME_PATCH, CHANGED_PATCH = 20.0, 48.0
"""Two images are copies if their most different patch is within SAME_PATCH grey levels, and never above CHANGED_PATCH.

In between, they are copies if that patch differs by at most OUTLIER_RATIO times as much as the average patch.
"""
OUTLIER_RATIO = 12


def group_near_duplicates(store: np.ndarray, ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Give each image of `store[ids]` a group number, which its near-copies share."""
    step = max(1, CHUNK_VALUES // store[0].size)
    sketches = np.concatenate([_thumbnails(store[ids[i : i + step]]) for i in range(0, len(ids), step)])
    sketches -= sketches.mean(0)
    class_sizes = np.bincount(labels + 1)[labels + 1]
    groups = np.zeros(len(ids), int)
    unsettled = np.arange(len(ids))
    thresholds = SIMILARITY_THRESHOLDS if len(ids) <= MAX_EXHAUSTIVE else SIMILARITY_THRESHOLDS[2:]
    for level, threshold in enumerate(thresholds):
        remaining = sketches[unsettled]
        members = np.arange(len(remaining))
        cells = [members] if len(remaining) <= MAX_EXHAUSTIVE else list(_partition(remaining, members))
        pairs = [cell[_similar_pairs(remaining[cell], threshold)] for cell in cells]
        components = _connected_components(len(remaining), pairs)
        groups[unsettled] = level * len(ids) + components
        oversized = np.bincount(components)[components] > np.maximum(class_sizes[unsettled] / 3, 2)
        large = (unsettled[components == each] for each in np.unique(components[oversized]))
        loose = [
            rows for rows in large if not _is_burst(store, ids, sketches, rows, class_sizes[rows].min(), threshold)
        ]
        if not loose:
            break
        unsettled = np.concatenate(loose)
    else:
        # No threshold divided these groups, so only identical images stay together.
        groups[unsettled] = [-1 - zlib.crc32(store[i].tobytes()) for i in ids[unsettled]]
    return np.unique(groups, return_inverse=True)[1]


def copies_of(store: np.ndarray, thumbnails: np.ndarray, originals: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Find the images in `among` that are the same picture as one of `originals`. Both are rows of `store`."""
    if not len(originals):
        return among[:0]
    candidate_thumbnails = thumbnails[among]
    first, second, distances = close_pairs(
        thumbnails[originals], candidate_thumbnails, match_tolerance(candidate_thumbnails)
    )
    rows, columns = (area_weights(min(max(side // 2, 1), 48), side) for side in store.shape[1:3])
    copies: set[int] = set()
    for pair in np.argsort(distances, kind="stable"):
        original = originals[first[pair]]
        candidate = among[second[pair]]
        if candidate not in copies:
            # Compare finer patches, since a thumbnail hardly shows a small object that moved before a fixed camera.
            difference = np.moveaxis(store[original].astype(np.float32) - store[candidate], 2, 0)
            patches = np.abs(rows @ difference @ columns.T)
            allowed = np.clip(OUTLIER_RATIO * patches.mean(), SAME_PATCH, CHANGED_PATCH)
            if patches.mean(0).max() <= allowed and patches.mean() <= CHANGED_PATCH / 3:
                copies.add(candidate)
    return np.array(sorted(copies), int)


def _is_burst(
    store: np.ndarray, ids: np.ndarray, sketches: np.ndarray, rows: np.ndarray, class_size: int, threshold: float
) -> bool:
    """Whether a group that is much of its class is one picture taken many times, and so must stay together.

    It may instead be a chain of images that are each like the next, or a class that is all one scene.
    """
    centre = sketches[rows].mean(0)
    like_centre = 2 * sketches[rows] @ centre >= threshold * (np.square(sketches[rows]).sum(1) + centre @ centre)
    if like_centre.mean() < 0.95:
        return False
    frames = store[ids[rows[:: len(rows) // 16 + 1]]].astype(np.float32)
    still = np.sqrt(frames.var(0).mean()) <= MAX_BURST_DEVIATION
    others = class_size - len(rows)
    if others >= max(2, class_size / 10):
        return True
    return bool(still and (others >= 2 or len(rows) <= len(ids) / 5))


def _thumbnails(images: np.ndarray) -> np.ndarray:
    """Sum each image over a grid of SIDE×SIDE cells, and flatten the result."""
    images = np.stack([_without_padding(x) for x in images]) if (images[:, -1, -1] == PADDING).all(1).any() else images
    count, height, width, channels = images.shape
    rows, columns = (np.eye(SIDE, dtype=np.float32)[np.arange(n) * SIDE // n].T for n in (height, width))
    narrow = (rows @ images.reshape(count, height, -1).astype(np.float32)).reshape(-1, width, channels)
    return (narrow.swapaxes(1, 2).reshape(-1, width) @ columns.T).reshape(count, -1)


def _without_padding(image: np.ndarray) -> np.ndarray:
    """Stretch a padded image over its frame. Otherwise images would seem alike for having the same shape."""
    height, width, _ = image.shape
    is_picture = image[:, :, 0] != PADDING
    used_rows = height - is_picture.any(1)[::-1].argmax()
    used_columns = width - is_picture.any(0)[::-1].argmax()
    return image.take(np.arange(height) * used_rows // height, 0).take(np.arange(width) * used_columns // width, 1)


def _partition(sketches: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    """Divide `members` into cells of similar images, by repeatedly halving along the first principal component."""
    if len(members) <= CELL_SIZE:
        yield members
        return
    sample = sketches[members[:: len(members) // 64]]
    direction = np.linalg.svd(sample - sample.mean(0), full_matrices=False)[2][0]
    projections = sketches[members] @ direction
    lower = projections <= np.median(projections)
    if lower.all():  # The median does not separate them, so any halving will do.
        lower = np.arange(len(members)) % 2 == 0
    yield from _partition(sketches, members[lower])
    yield from _partition(sketches, members[~lower])


def _similar_pairs(sketches: np.ndarray, threshold: float) -> np.ndarray:
    """Find similar rows, as an array of shape (2, pairs). A row keeps 32 partners at most, enough to link them."""
    half = threshold * np.square(sketches).sum(1) / 2
    pairs = []
    for start in range(0, len(sketches), CELL_SIZE):
        close = sketches[start : start + CELL_SIZE] @ sketches.T - half >= half[start : start + CELL_SIZE, None]
        first, second = np.divmod(np.flatnonzero(close), len(sketches))
        few = np.arange(len(first)) - np.searchsorted(first, first) < 32
        pairs.append(np.stack([first[few] + start, second[few]]))
    return np.concatenate(pairs, 1)


def _connected_components(count: int, pairs: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph

    first, second = np.concatenate(pairs, 1)
    graph = coo_array((np.ones(len(first)), (first, second)), shape=(count, count))
    _, components = csgraph.connected_components(graph, directed=False)
    return components
