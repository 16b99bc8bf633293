"""What the report shows of any network on images."""

from collections.abc import Iterator, Sequence

import numpy as np

from optomotor.algorithms.inference import Predictor
from optomotor.data.pictures import as_array, as_image
from optomotor.jsontypes import Json
from optomotor.nets.pretrained import cut_to_feature_maps
from optomotor.nets.sequential import Sequential
from optomotor.reports.drawing import make_gallery, normalise_signed_tiles, tile_images
from optomotor.reports.figures import Chart, Figures, RunRecord, Stat, render_template
from optomotor.training.progress import format_number

MOST_CONFUSED_CLASSES = 30
GRADIENT_CAPTION = (
    "Root mean squares, from violet at the input to yellow at the output. "
    "If it shrinks by orders toward the input, it is vanishing."
)


def common_figures(run: RunRecord, exhibits: Json, per_class: str = "", with_boxes: bool = False) -> Figures:
    """`per_class` names the score that each class has."""
    from optomotor.reports import charts  # Matplotlib is slow to import, and `predict` has no use for it.

    logged, shown = run.logged, []
    if "loss" in logged:
        shown.append(Chart("Training loss", charts.plot_log_scale(run.rows, ["loss"], "loss")))
    if layers := [name for i in range(1, len(logged)) if (name := f"gradient_{i}") in logged]:
        svg = charts.plot_log_scale(run.rows, layers, "gradient")
        shown.append(Chart("The gradient's size in each layer", svg, GRADIENT_CAPTION))
    values = {"galleries": exhibits.get("galleries", ()), "per_class": per_class, "with_boxes": with_boxes}
    details = render_template(__package__, "details.html", result=run.result, **values)
    return Figures(_stats(run.result) if run.result else (), charts=shown, details=details)


def describe_confusion(classes: Sequence[str], counts: np.ndarray) -> Json:
    """`counts` has a row for each true class. Of many classes, it keeps those that are in the most mistakes."""
    mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
    kept = np.sort(np.argsort(-mistakes, kind="stable")[:MOST_CONFUSED_CLASSES])
    return {
        "classes": [classes[label] for label in kept],
        "counts": counts[np.ix_(kept, kept)].tolist(),
        "of": len(classes),
    }


def render_confusion(table: Json, things: str) -> str:
    return render_template(__package__, "confusion.html", table=table, things=things)


def encoder_galleries(encoder: Sequential, image: np.ndarray) -> list[Json]:
    """Draw the first layer's filters, and the feature maps for a batch of one image."""
    return [*_filters(encoder), *_feature_maps(encoder, image)]


def _stats(result: Json) -> list[Stat]:
    label = f"Test {result['metric']}"
    if result["score"] is None:
        score = Stat(label, "none", "Every image was trained on.")
    else:
        error = f"± {result['standard_error']:.2g} " if "standard_error" in result else ""
        score = Stat(label, format_number(result["score"]), f"{error}on {result['images']} unseen images")
    epochs = result["epochs"]
    return [
        score,
        Stat("Training images", f"{result['splits']['train']:,}", f"{epochs:g} {'epoch' if epochs == 1 else 'epochs'}"),
    ]


def _filters(encoder: Sequential) -> Iterator[Json]:
    for place in encoder.weighted[:1]:
        layer, shape = encoder.layers[place], encoder.shapes[place]
        if not layer.own and len(shape) == 3 and shape[2] in (1, 3):
            weight = np.moveaxis(np.asarray(encoder.weights[place]["weight"]), -1, 0)[:64]
            tiles = normalise_signed_tiles(weight.reshape(-1, *shape) if layer.kind == "dense" else weight)
            picture = tile_images(tiles, 16 if layer.kind == "dense" else 32)
            yield make_gallery(
                "The first layer's filters", "Light is positive, and dark negative.", "pixels", [(picture, "")]
            )


def _feature_maps(encoder: Sequential, image: np.ndarray) -> Iterator[Json]:
    encoder = cut_to_feature_maps(encoder, encoder.shape) if encoder.is_transformer else encoder
    if taps := tuple(end for end in encoder.stage_ends if encoder.weighted and end > encoder.weighted[0]):
        items = []
        for maps in Predictor(encoder[: taps[-1]], int8=True, taps=taps).run_taps(image):
            tiles = np.moveaxis(maps, 3, 0)[:15, 0, ..., None]
            tiles = (tiles - tiles.min((1, 2), keepdims=True)) / (np.ptp(tiles, (1, 2), keepdims=True) + 1e-12)
            seen = as_array(as_image(image[0]).convert("L").resize(tiles.shape[2:0:-1])) / 255
            label = f"{len(tiles)} of {maps.shape[3]} maps of {maps.shape[1]}×{maps.shape[2]}"
            items.append((tile_images(np.concatenate([seen[None], tiles]), 16), label))
        yield make_gallery(
            "Feature maps", "A training image on the left, and what each depth makes of it.", "pixels", items
        )
