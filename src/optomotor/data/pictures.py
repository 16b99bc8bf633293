"""Loads one picture, from a file or an array, as upright 8-bit pixels of a given size."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from optomotor.errors import BadInput

Picture = Path | np.ndarray | Image.Image
ImageShape = tuple[int, int, int]
"""The height, width and channels of the images that a network takes."""
PixelRange = tuple[float, float]
"""The pixel values that stand for black and for white."""

MIN_RANGE_SHARE = 1 / 8
"""Images that use less than this share of their type's range would have too few levels left as bytes."""
MAX_PIXELS = 150_000_000
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"}) | frozenset(
    {".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"}
)
PADDING = 114
"""The grey level that fills the rest of the frame when a picture keeps its aspect ratio."""


class UnreadableImage(BadInput):
    """A file cannot be read as a picture. The message gives only the reason, and the caller adds the name."""


class ImageInfo(NamedTuple):
    """What an image's header says. The height and width are those of the upright picture."""

    height: int
    width: int
    colour: bool
    orientation: int = 1
    """The EXIF orientation, from 1 to 8. Above 4, the stored pixels have their width and height swapped."""
    deep: bool = False
    """Whether it has more than 8 bits per channel."""


def read_info(picture: Picture) -> ImageInfo:
    if isinstance(picture, np.ndarray):
        return ImageInfo(picture.shape[0], picture.shape[1], picture.shape[2] >= 3, deep=picture.dtype != np.uint8)
    with _open_picture(picture) as image:
        return _read_header(image)


def load_upright(picture: Picture, channels: int = 3, pixel_range: PixelRange | None = None) -> Image.Image:
    """Load a picture at its full size, turned as its EXIF orientation says."""
    with _open_picture(picture, pixel_range) as image:
        return _convert_mode(ImageOps.exif_transpose(image), channels, pixel_range)


def load_resized(
    picture: Picture, frame: ImageShape, keep_shape: bool = False, pixel_range: PixelRange | None = None
) -> tuple[np.ndarray, ImageInfo]:
    """Load a picture stretched to fill the frame. With `keep_shape`, fit it into the top left corner instead."""
    if isinstance(picture, np.ndarray) and picture.shape == frame:
        return _to_bytes(picture, pixel_range), read_info(picture)
    with _open_picture(picture, pixel_range) as image:
        info = _read_header(image)
        size = fitted_size(info, frame) if keep_shape else (frame[1], frame[0])
        if isinstance(picture, Path):
            image.draft(None, size[::-1] if info.orientation > 4 else size)  # JPEG decodes quicker at ½, ¼ or ⅛.
        upright = ImageOps.exif_transpose(image) if info.orientation > 1 else image
        resized = _convert_mode(upright, frame[2], pixel_range).resize(size, Image.Resampling.BILINEAR, reducing_gap=3)
    pixels = np.full(frame, PADDING, np.uint8)
    pixels[: size[1], : size[0]] = as_array(resized)
    return pixels, info


def as_array(image: Image.Image) -> np.ndarray:
    """Convert to an array that has a channel axis, even if the image is grey."""
    return np.atleast_3d(np.asarray(image))


def as_image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def fitted_size(info: ImageInfo, frame: ImageShape) -> tuple[int, int]:
    """The largest width and height at which a picture fits in the frame and keeps its aspect ratio."""
    return scaled_size(info, min(frame[0] / info.height, frame[1] / info.width))


def scaled_size(info: ImageInfo, scale: float) -> tuple[int, int]:
    return max(1, round(info.width * scale)), max(1, round(info.height * scale))


def as_bytes(images: ArrayLike, name: str, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Convert images of any usual layout and range to uint8 of shape (count, height, width, channels)."""
    batch = as_batch(images, name)
    if batch.dtype == np.uint8:
        return batch
    pixel_range = pixel_range or conventional_range([batch], name)
    return np.concatenate([_to_bytes(batch[i : i + 256], pixel_range) for i in range(0, len(batch), 256)])


def as_batch(images: ArrayLike, name: str) -> np.ndarray:
    """Arrange images as (count, height, width, channels). They may be flattened squares, or channels-first."""
    batch = np.asarray(images)
    if batch.ndim == 2 and (side := round(batch.shape[1] ** 0.5)) ** 2 == batch.shape[1]:
        batch = batch.reshape(len(batch), side, side)
    if batch.ndim == 4 and batch.shape[3] > 4 and batch.shape[1] in (1, 3, 4):
        batch = np.moveaxis(batch, 1, 3)
    batch = batch[..., None] if batch.ndim == 3 else batch
    if batch.ndim != 4 or batch.shape[3] > 4 or not batch.size or batch.dtype.kind not in "buif":
        raise BadInput(
            f"{name} is {batch.dtype} of shape {np.shape(images)}. Images are numbers of shape "
            "(count, height, width), or (count, height, width, channels) with up to 4 channels."
        )
    return batch


def conventional_range(arrays: Sequence[np.ndarray], name: str) -> PixelRange:
    """The range that such arrays have by convention: 0 to 65,535 for uint16, and otherwise 0 to 1 or 0 to 255."""
    low = min(float(array.min()) for array in arrays)
    high = max(float(array.max()) for array in arrays)
    white = 1 if high <= 1.001 else 255
    if arrays[0].dtype == np.uint16:
        white = 65_535
    if not -0.001 <= low <= high <= 1.001 * white:
        raise BadInput(
            f"{name} has values from {low:.4g} to {high:.4g}. Give pixels as they were recorded: "
            "from 0 to 1, from 0 to 255, or uint16."
        )
    return 0, white


class ValueStats(NamedTuple):
    """A summary of the pixel values in images of more than 8 bits."""

    low: float
    high: float
    white: float
    """The value that stands for white by convention."""
    whole: bool
    """Whether all the values are whole numbers."""

    @staticmethod
    def of(values: np.ndarray) -> "ValueStats":
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        whole = finite.dtype.kind != "f" or not (finite % 1).any()
        return ValueStats(float(finite.min()), float(finite.max()), _usual_white(finite), whole)


def read_value_stats(picture: Picture) -> ValueStats | None:
    """Summarise a picture's values. Returns None for an 8-bit picture, or one that cannot be read."""
    if isinstance(picture, np.ndarray):
        return None if picture.dtype == np.uint8 else ValueStats.of(picture)
    try:
        with _open_picture(picture) as image:
            return ValueStats.of(np.asarray(image)) if _is_deep(image) else None
    except UnreadableImage:
        return None


def range_to_stretch(stats: Sequence[ValueStats]) -> PixelRange | None:
    """The range that the images really use, or None if their conventional range suits them.

    It does not if it would flatten or clip them, as with 12-bit values in a 16-bit file, or depth in metres.
    """
    low = min(each.low for each in stats)
    high = max(each.high for each in stats)
    white = max(each.white for each in stats)
    one_scale = len({each.white for each in stats if each.high}) <= 1
    lossless = white <= 255 and all(each.whole for each in stats)
    fits = one_scale and -0.001 <= low <= high <= 1.001 * white
    enough_levels = lossless or high - low >= MIN_RANGE_SHARE * white
    if low == high or (fits and enough_levels):
        return None
    return low, high


def as_pictures(given: object, pixel_range: PixelRange | None = None) -> tuple[list[Picture], bool]:
    """Convert a path, a PIL image, an array or several of these to a list, and say whether there were several."""
    if isinstance(given, str | os.PathLike):
        return [Path(given).expanduser()], False
    if isinstance(given, Image.Image):
        return [given], False
    if isinstance(given, list | tuple):
        return [picture for each in given for picture in as_pictures(each, pixel_range)[0]], True
    array = np.asarray(given)
    # Three axes are a batch of grey images, unless the first or the last could be the channels.
    is_batch = array.ndim == 4 or (array.ndim == 3 and array.shape[2] > 4 and array.shape[0] != 3)
    return list(as_bytes(array if is_batch else array[None], "The image", pixel_range)), is_batch


@functools.cache
def _allowed_formats() -> tuple[str, ...]:
    """The formats that Pillow may open. Its others are rare in data sets, and one of them would run Ghostscript."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "HEIF"


@contextlib.contextmanager
def _open_picture(picture: Picture, pixel_range: PixelRange | None = None) -> Iterator[Image.Image]:
    if isinstance(picture, np.ndarray):
        yield as_image(_to_bytes(picture, pixel_range))
        return
    if isinstance(picture, Image.Image):
        yield picture
        return
    too_large = UnreadableImage(f"it has over {MAX_PIXELS:,} pixels")
    try:
        if not picture.is_file():
            raise UnreadableImage("there is no such file")
        with Image.open(picture, formats=_allowed_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise UnreadableImage("it is not an image" if picture.stat().st_size else "it is empty") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableImage(getattr(error, "strerror", None) or str(error).strip()) from None


def _read_header(image: Image.Image) -> ImageInfo:
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    orientation = int(tag) if tag in range(1, 9) else 1
    width, height = image.size[::-1] if orientation > 4 else image.size
    return ImageInfo(height, width, Image.getmodebase(image.mode) != "L", orientation, _is_deep(image))


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _usual_white(values: np.ndarray) -> float:
    if values.dtype.kind != "f" or values.max() > 255:
        return 65_535
    return 255 if values.max() > 1.001 else 1


def _to_bytes(values: np.ndarray, pixel_range: PixelRange | None) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values, posinf=0, neginf=0)
    black, white = pixel_range or (0, _usual_white(values))
    return ((values - float(black)) * (255 / (white - black)) + 0.5).clip(0, 255).astype(np.uint8)


def _convert_mode(image: Image.Image, channels: int, pixel_range: PixelRange | None) -> Image.Image:
    """Convert to 8-bit grey or RGB. Transparent parts become white, unless that would hide the picture."""
    if _is_deep(image):
        image = Image.fromarray(_to_bytes(np.asarray(image), pixel_range))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        min_alpha, max_alpha = cast(tuple[int, int], image.getchannel("A").getextrema())
        if max_alpha == 0:  # Some renderers leave the alpha channel empty.
            shown = image
        elif min_alpha == 0 and np.asarray(shown).min() >= 250:  # A white drawing needs a black background.
            shown = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)
        image = shown
    return image.convert("RGB" if channels == 3 else "L")
