"""How an autoencoder is scored, shown and saved."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np

from optomotor import trees
from optomotor.algorithms.encoder_decoder import EncoderDecoder
from optomotor.data.dataset import Dataset, Subset
from optomotor.exports.signatures import Signature
from optomotor.jsontypes import Json
from optomotor.nets.layers import ACTIVATIONS
from optomotor.nets.runtime import Session
from optomotor.nets.sequential import Sequential
from optomotor.reports.drawing import make_gallery, tile_images
from optomotor.reports.figures import Figures, RunRecord
from optomotor.tasks.images.figures import common_figures, encoder_galleries
from optomotor.tasks.images.models import run_file
from optomotor.tasks.images.objective import Objective, describe_mean
from optomotor.tasks.reconstruction.model import AutoencoderModel, encoder_signature
from optomotor.training.config import Config
from optomotor.training.folder import Arrays, read_json


class ReconstructionObjective(Objective[EncoderDecoder, None]):
    def score_noise(self, score: float, count: int) -> float:
        return 0.01 * score

    def score(self, network: EncoderDecoder, images: Subset) -> tuple[Json, None]:
        return describe_mean(network.errors(images)), None

    def make_exhibits(self, network: EncoderDecoder, data: Dataset, outputs: None, config: Config) -> Json:
        shown = data.test if len(data.test) else data.train
        reconstructions = _reconstructions(network, shown, config.settings.get("noise", 0.0))
        return {"galleries": [reconstructions, *encoder_galleries(network.encoder, data.train[:1])]}

    def figures(self, run: RunRecord) -> Figures:
        return common_figures(run, read_json(run.folder.exhibits) or {})

    def header(self, network: EncoderDecoder) -> Json:
        return {"kind": "autoencoder", "output": network.output, "tied": "weight" not in network.decoder[0]}

    def restore(self, stacks: Mapping[str, Sequential], arrays: Arrays, header: Json) -> EncoderDecoder | None:
        if header["output"] not in ACTIVATIONS:
            return None
        return trees.from_arrays(
            EncoderDecoder.from_encoder(stacks["encoder"], header["tied"], header["output"]), arrays
        )

    def make_model(self, network: EncoderDecoder) -> AutoencoderModel:
        return AutoencoderModel(network)

    def signature(self, network: EncoderDecoder) -> Signature:
        return encoder_signature(network)

    def score_file(self, network: EncoderDecoder, session: Session, images: Subset) -> float:
        """The file holds the encoder alone, so its codes are decoded here."""
        (codes,) = run_file(session, images)
        logits = network.decode(jnp.asarray(codes).reshape(-1, *network.encoder.shapes[-1]))
        return float(np.square(ACTIVATIONS[network.output](logits) - images[:] / 255).mean())


def _reconstructions(coder: EncoderDecoder, part: Subset, noise: float) -> Json:
    clean = part.spread(16)[:]
    rows = [clean, clean * (np.random.default_rng(0).random(clean.shape) >= noise)] if noise else [clean]
    made = np.concatenate([images for _, images, _ in coder.reconstructions(rows[-1])])
    caption = f"From the top: the image, {'with a share of it masked, ' * bool(noise)}and what is made from its code."
    picture = tile_images(np.concatenate([*(row / 255 for row in rows), made]), len(clean))
    return make_gallery("Reconstructions", caption, "pixels", [(picture, "")])
