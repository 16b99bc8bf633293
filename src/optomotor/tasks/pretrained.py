"""The encoder that a run starts from: another run's, or the user's own module."""

from optomotor.errors import BadInput
from optomotor.nets.backend import Shape
from optomotor.nets.layer import Layer
from optomotor.nets.sequential import Sequential
from optomotor.nets.user_module import UserModule
from optomotor.tasks.loading import kind_of_model, load_network
from optomotor.training.folder import RunFolder


def load_encoder(source: str, module: object) -> Sequential | None:
    """Give the encoder of the run that `source` names. None if it names a module, for which see `wrap_module`."""
    if source.startswith("python:"):
        if module is None:
            name = source.removeprefix("python:")
            raise BadInput(f"The encoder was your own {name}, and a run holds no code. Pass it again as encoder=.")
        return None
    run = RunFolder(source)
    encoder = kind_of_model(run).lend_encoder(load_network(run))
    if encoder is None:
        raise BadInput(f"{source} is a controller. --encoder takes a run on images, such as an autoencoder or a cnn.")
    return encoder.as_pretrained()


def wrap_module(module: object, shape: Shape) -> Sequential:
    """Make an encoder of the user's module, for images or vectors of that shape."""
    user_module, weights = UserModule.of(module, shape)
    encoder = Sequential((weights,), (Layer("own", own=user_module),), shape)
    is_image = len(shape) == 3
    return (Sequential.scaling(shape) + encoder if is_image else encoder).as_pretrained()
