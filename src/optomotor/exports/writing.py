"""Convert a run's model, check it, and only then write the file."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from optomotor.data.pictures import ImageShape, load_resized
from optomotor.errors import BadInput, OptomotorError, RunFailed
from optomotor.exports import framing, portability, quantising
from optomotor.exports.graph import add_metadata, build_model, draw_noise_inside
from optomotor.exports.signatures import IMAGE, Examples, Signature, make_up_images
from optomotor.jsontypes import Json
from optomotor.nets.onnx_graph import FLOAT, OnnxGraph
from optomotor.nets.runtime import Session, open_session
from optomotor.training.config import Config
from optomotor.training.folder import atomic_write

TOLERANCE = 2e-3
"""Of a probability, or as a share of an action's range, a code's size or an image's side."""
PIXEL_TOLERANCE = 2
"""The grey levels by which the file's resizing may differ from `predict`'s. Each of its two passes rounds."""
FACTS = ("score_before", "score_after", "metric", "quantised", "unsupported", "note")
"""The keys of the metadata that `export` prints."""


def write_onnx(
    path: Path, config: Config, signature: Signature, examples: Examples | None, portable: bool, int8: bool
) -> None:
    """`examples` are the run's own images, which `int8` needs."""
    if portable and signature.draws:
        raise BadInput(
            "This policy samples its actions, and small runtimes draw no random numbers. Add --deterministic."
        )
    portable |= signature.is_always_portable
    signature = (signature.portable or signature) if portable else signature
    facts: Json = {"task": Path(str(config.task)).name, "algo": Path(str(config.algo)).name, **(signature.facts or {})}
    try:
        model = build_model(signature, portable)
        session = _open(model, signature, portable)
        _require_same_answers(path, signature, session, examples, portable)
        if int8 and examples:
            model, scores = _quantise(model, signature, session, examples, portable)
            facts |= scores
        if signature.draws:
            draw_noise_inside(model, signature)
        if signature.finish:
            signature.finish(model)
        if signature.draws or signature.finish:
            open_session(model)
    except OptomotorError:
        raise
    except Exception as error:
        raise RunFailed.caused_by("The model cannot be converted to ONNX", error) from error
    if portable and (unsupported := portability.describe_unsupported(model)):
        facts["unsupported"] = unsupported
    add_metadata(model, signature, facts)
    with atomic_write(path) as partial:
        partial.write_bytes(model.SerializeToString())


def read_facts(path: Path) -> Json:
    """Give what a file's metadata says of its scores and of the runtimes that cannot run it."""
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props if entry.key in FACTS}
    return {key: json.loads(text) if key.startswith("score") else text for key, text in metadata.items()}


def _open(model: onnx.ModelProto, signature: Signature, portable: bool) -> Session:
    """A portable file's session takes a batch too, and runs its rows in turn, with any optional input filled in."""
    session = open_session(model)
    if not portable:
        return session

    def run_rows(feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        count = len(feed[signature.inputs[0].name])
        defaults = {port.name: np.ones((count, *port.shape), port.dtype) for port in signature.inputs if port.optional}
        feed = defaults | feed
        rows = [session({name: x[row : row + 1] for name, x in feed.items()}) for row in range(count)]
        return [np.concatenate(parts) for parts in zip(*rows, strict=True)]

    return run_rows


def _require_same_answers(
    path: Path, signature: Signature, session: Session, examples: Examples | None, portable: bool
) -> None:
    """An image model's resizing is checked apart, as a grey level's difference can change which box is kept."""
    port = signature.inputs[0]
    if port.resize:
        frame = port.shape[0], port.shape[1], port.shape[2]
        # At twice the network's size the file's resizing has no rounding errors, so the whole file can be compared.
        batches = [make_up_images(frame if portable else (2 * frame[0], 2 * frame[1], frame[2]))]
        if examples:
            batches.append(examples.training[:4])
        differences = [each for batch in batches for each in signature.differences(session, batch)]
        if examples and not portable:
            pixels = max(_resizing_differences(frame, port.resize == "pad", examples.pictures), default=0)
            if pixels > PIXEL_TOLERANCE:
                raise RunFailed(f"The ONNX model's resizing is off by {pixels:g} levels, so {path} was not written.")
    else:
        differences = list(signature.differences(session))
    difference = float(np.max([np.max(each, initial=0) for each in differences]))
    if not difference <= TOLERANCE:
        raise RunFailed(f"The ONNX model differs from predict by {difference:.2g}, so {path} was not written.")


def _resizing_differences(frame: ImageShape, keep_shape: bool, pictures: list[np.ndarray]) -> Iterator[float]:
    graph = OnnxGraph()
    output = graph.channels_last(framing.frame_image(graph, IMAGE, frame, keep_shape).pixels)
    taken = onnx.helper.make_tensor_value_info(IMAGE, onnx.TensorProto.UINT8, [1, "height", "width", frame[2]])
    session = open_session(graph.finish([taken], [onnx.helper.make_tensor_value_info(output, FLOAT, None)]))
    for picture in pictures:
        (resized,) = session({IMAGE: picture[None]})
        yield float(np.abs(resized[0] - load_resized(picture, frame, keep_shape)[0]).max())


def _quantise(
    model: onnx.ModelProto, signature: Signature, session: Session, examples: Examples, portable: bool
) -> tuple[onnx.ModelProto, Json]:
    """Prefer 8-bit arithmetic, which is faster, if it keeps the answers on images that are not the test's."""
    arithmetic = None
    is_transformer = signature.has_transformer or (signature.stack is not None and signature.stack.is_transformer)
    if is_transformer and not portable:
        arithmetic = quantising.quantise_weights(build_model(signature, portable, int8=True))
    elif not is_transformer and quantising.has_convolutions(model):
        arithmetic = quantising.quantise_weights(quantising.quantise_convolutions(model, examples.training))
    if arithmetic and examples.keeps_answers(session, _open(arithmetic, signature, portable)):
        quantised, what = arithmetic, "weights and activations"
    else:
        quantised, what = quantising.quantise_weights(model), "weights"
    scores = {
        "score_before": examples.score(session),
        "score_after": examples.score(_open(quantised, signature, portable)),
    }
    return quantised, {"quantised": what, "metric": examples.metric, **scores}
