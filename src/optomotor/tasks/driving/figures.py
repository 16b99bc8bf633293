"""The report's figures for a driving policy: a map of its interventions, and saliency maps of what it looks at."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageFilter

from optomotor.compiling import compiled
from optomotor.nets.policy import Policy
from optomotor.reports.drawing import make_gallery
from optomotor.tasks.driving.model import Driver
from optomotor.tasks.driving.simulator import passes
from optomotor.tasks.driving.simulator.path import CELL_METRES
from optomotor.tasks.driving.tracks import Track

MAX_MAP_POINTS = 2000
SALIENCY_VIEWS = 12
SALIENCY_ZOOM = 5
SEGMENT_GAP = 0.15
"""Segments are drawn one below another, since nothing says where each one lies. The gap is a share of their length."""


def make_exhibits(track: Track, driver: Driver, steps: passes.Steps) -> dict[str, object]:
    """Make the figures for the passes `steps` over `track`, as data that can be written as JSON."""
    return {"map": _make_map(track, steps, driver.lane_m), "galleries": [_make_saliency_gallery(track, driver)]}


def _make_map(track: Track, steps: passes.Steps, lane_m: float) -> dict[str, object]:
    """Rebuild the path of each segment from its curvature, and mark the interventions. A point is x + iy."""
    course = jax.device_get(track.lane.course)
    segment_starts = np.flatnonzero(np.diff(course.start)) + 1
    paths = []
    top = 0.0
    for curvature in np.split(course.curvature, segment_starts):
        headings = np.cumsum(CELL_METRES * curvature, dtype=float)
        path = np.cumsum(CELL_METRES * np.exp(1j * headings))
        path *= np.exp(-1j * np.angle(path[-1]))  # The rotation makes each segment run from left to right.
        path += 1j * (top - path.imag.max())
        paths.append(lane_m * path)
        top = path.imag.min() - SEGMENT_GAP * course.length / (1 + len(segment_starts))

    cell_count = len(course.step)
    intervention_cells = (steps.car.along[steps.intervened] / CELL_METRES).astype(int).clip(0, cell_count - 1)
    intervention_stride = 1 + len(intervention_cells) // MAX_MAP_POINTS
    interventions = np.concatenate(paths)[intervention_cells[::intervention_stride]]
    path_stride = 1 + cell_count // MAX_MAP_POINTS
    return {"paths": [_to_xy(path[::path_stride]) for path in paths], "interventions": _to_xy(interventions)}


def _to_xy(points: np.ndarray) -> list[list[float]]:
    return np.round([points.real, points.imag], 2).tolist()


def _make_saliency_gallery(track: Track, driver: Driver) -> Mapping[str, object]:
    views, policy_curvatures, human_curvatures = passes.steer_recorded_frames(track.lane, driver.policy, SALIENCY_VIEWS)
    saliencies = np.asarray(_compute_saliency(driver.policy, views))
    pictures = [
        (
            _overlay_saliency(view, saliency),
            f"steers {policy / driver.lane_m:+.4f}\nthe human {human / driver.lane_m:+.4f}",
        )
        for view, saliency, policy, human in zip(views, saliencies, policy_curvatures, human_curvatures, strict=True)
    ]
    caption = (
        "The policy's window on untouched frames, after it is sharpened. "
        "Red marks the pixels that move the steering most: gradient times contrast."
    )
    return make_gallery("What the policy looks at", caption, "views", pictures)


def _overlay_saliency(view: np.ndarray, saliency: np.ndarray) -> Image.Image:
    rows, columns = saliency.shape
    size = SALIENCY_ZOOM * columns, SALIENCY_ZOOM * rows
    scaled = (saliency / (np.percentile(saliency, 99) + 1e-20)).clip(0, 1)
    heat = Image.fromarray((255 * scaled).astype(np.uint8))
    heat = heat.resize(size, Image.Resampling.BILINEAR).filter(ImageFilter.GaussianBlur(3))
    # Faint saliency is dropped, and the strongest stays a little transparent, so that the road shows through.
    opacity = heat.point(lambda level: min(230, 1.6 * level) if level > 30 else 0)
    picture = Image.fromarray(view[..., 0]).resize(size, Image.Resampling.BILINEAR).convert("RGB")
    picture.paste("#ff3b1d", mask=opacity)
    return picture


@compiled
def _compute_saliency(policy: Policy, views: jax.Array) -> jax.Array:
    """Return |gradient × input| for each pixel, with the input measured from middle grey."""
    views = views.astype(jnp.float32)
    gradients = jax.grad(lambda x: policy.network(policy.normaliser((x,))).sum())(views)
    return jnp.abs(gradients * (views - 128))[..., 0]
