"""A trained classifier. It is apart from its training, so that prediction imports no optimiser."""

from typing import cast

import equinox as eqx

from optomotor.data.pictures import ImageShape, PixelRange
from optomotor.nets.sequential import Sequential


class Classifier(eqx.Module):
    stack: Sequential
    classes: tuple[str, ...] = eqx.field(static=True)
    keeps_aspect: bool = eqx.field(static=True, default=False)
    """Images are padded to its frame, and not stretched."""
    pixel_range: PixelRange | None = eqx.field(static=True, default=None)

    @property
    def frame(self) -> ImageShape:
        return cast(ImageShape, self.stack.shape)

    @property
    def encoder(self) -> Sequential:
        return self.stack[:-1]
