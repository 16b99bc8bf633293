"""One picture, from a file or an array, as upright bytes of a given size."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from optomotor.errors import BadInput

Picture = Path | np.ndarray | Image.Image
Frame = tuple[int, int, int]
"""The height, width and channels of the images that a network takes."""

MOST_PIXELS = 150_000_000
SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}) | frozenset(
    {".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"}
)
PADDING = 114
"""The grey round a picture that keeps its shape in a frame."""


class Unreadable(BadInput):
    """A file gives no picture. The message is the reason alone."""


class Header(NamedTuple):
    height: int
    """Of the upright picture."""
    width: int
    colour: bool
    orientation: int = 1
    """EXIF's number for how the stored pixels are turned."""


def header(picture: Picture) -> Header:
    if isinstance(picture, np.ndarray):
        return Header(picture.shape[0], picture.shape[1], picture.shape[2] >= 3)
    with _opened(picture) as image:
        return _header(image)


def upright(picture: Picture, channels: int = 3) -> Image.Image:
    """At its full size."""
    with _opened(picture) as image:
        return _plain(ImageOps.exif_transpose(image), channels)


def framed(picture: Picture, frame: Frame, keep_shape: bool = False) -> tuple[np.ndarray, Header]:
    """Stretched to fill the frame, or with `keep_shape` as large as fits in its top left corner."""
    if isinstance(picture, np.ndarray) and picture.shape == frame:
        return picture, header(picture)
    with _opened(picture) as image:
        found = _header(image)
        size = fitting(found, frame) if keep_shape else (frame[1], frame[0])
        if isinstance(picture, Path):
            image.draft(None, size[::-1] if found.orientation > 4 else size)  # JPEG decodes quicker at ½, ¼ or ⅛.
        turned = ImageOps.exif_transpose(image) if found.orientation > 1 else image
        small = _plain(turned, frame[2]).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.full(frame, PADDING, np.uint8)
    pixels[: size[1], : size[0]] = as_array(small)
    return pixels, found


def as_array(image: Image.Image) -> np.ndarray:
    """With a channel axis even if it is grey."""
    return np.atleast_3d(np.asarray(image))


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fitting(found: Header, frame: Frame) -> tuple[int, int]:
    """The width and height of a picture that keeps its shape in the frame."""
    zoom = min(frame[0] / found.height, frame[1] / found.width)
    return max(1, round(found.width * zoom)), max(1, round(found.height * zoom))


def as_bytes(images: Any, name: str) -> np.ndarray:
    """Images as (count, height, width, channels) bytes, from the layouts and ranges that arrays come in."""
    x = np.asarray(images)
    if x.ndim == 2 and (side := round(x.shape[1] ** 0.5)) ** 2 == x.shape[1]:
        x = x.reshape(len(x), side, side)
    if x.ndim == 4 and x.shape[3] > 4 and x.shape[1] in (1, 3, 4):
        x = np.moveaxis(x, 1, 3)
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or x.shape[3] > 4 or not x.size or x.dtype.kind not in "buif":
        raise BadInput(
            f"{name} is {x.dtype} of shape {np.shape(images)}. Images are numbers of shape "
            "(count, height, width), or (count, height, width, channels) with up to 4 channels."
        )
    if x.dtype == np.uint8:
        return x
    low, high = float(x.min()), float(x.max())
    white = 65_535 if x.dtype == np.uint16 else 1 if high <= 1.001 else 255
    if not -0.001 <= low <= high <= 1.001 * white:
        raise BadInput(
            f"{name} has values from {low:.4g} to {high:.4g}. Give pixels as they were recorded: "
            "from 0 to 1, from 0 to 255, or uint16."
        )
    return np.concatenate([(x[i : i + 256] * (255 / white) + 0.5).astype(np.uint8) for i in range(0, len(x), 256)])


def as_pictures(given: Any) -> tuple[list[Picture], bool]:
    """What a Python caller gives: a path, a PIL image or an array, or several. Also whether it was several."""
    if isinstance(given, str | os.PathLike):
        return [Path(given).expanduser()], False
    if isinstance(given, Image.Image):
        return [given], False
    if isinstance(given, list | tuple):
        return [picture for each in given for picture in as_pictures(each)[0]], True
    shape = np.shape(given)
    several = len(shape) == 4 or (len(shape) == 3 and shape[2] > 4 and shape[0] != 3)
    return list(as_bytes(given if several else np.asarray(given)[None], "The image")), several


@functools.cache
def _formats() -> tuple[str, ...]:
    """Pillow's others are not pictures that people keep, and one of them would run Ghostscript."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF"


@contextlib.contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    if isinstance(picture, np.ndarray):
        yield as_image(picture)
        return
    if isinstance(picture, Image.Image):
        yield picture
        return
    too_large = Unreadable(f"it has over {MOST_PIXELS:,} pixels")
    try:
        if not picture.is_file():
            raise Unreadable("there is no such file")
        with Image.open(picture, formats=_formats()) as image:
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise Unreadable("it is not an image" if picture.stat().st_size else "it is empty") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise Unreadable(getattr(error, "strerror", None) or str(error).strip()) from None


def _header(image: Image.Image) -> Header:
    noted: Any = image.getexif().get(ExifTags.Base.Orientation)
    orientation = int(noted) if noted in range(1, 9) else 1
    width, height = image.size[::-1] if orientation > 4 else image.size
    return Header(height, width, Image.getmodebase(image.mode) != "L", orientation)


def _plain(image: Image.Image, channels: int) -> Image.Image:
    """Grey or RGB bytes. Transparent parts are white, as a viewer shows them."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65_535 if image.mode != "F" or values.max() > 255 else 255 if values.max() > 1 else 1
        image = Image.fromarray((values * (255 / white) + 0.5).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB" if channels == 3 else "L")
