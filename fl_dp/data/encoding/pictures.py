"""An image's file or array as an RGB picture, which follows from that image alone."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import numpy as np

from fl_dp.errors import FlDpError, first_line

_BACKGROUND = 128, 128, 128  # a grey, on which both black and white drawings show
_WHITE_OF_16_BITS = 65_535
_MOST_ELONGATED = 200  # since a model's preparation scales the shorter side up
_ROUNDING = 1e-3


class UnreadableImageError(FlDpError):
    """An image cannot be made a picture. The message names it, and says why."""


def picture(image: Any, version: int, pixel_range: Sequence[float] | None = None) -> Any:
    """Return a path or an array as an RGB picture. An array has its channels first or last.

    `pixel_range` has the values of black and white, in an array or a file of more than 8 bits.
    Version 1 ignores transparency, and stretches such a file to its own range.
    """
    if not isinstance(image, str):
        with _naming("an array"):
            return _of_array(image, pixel_range)
    with _opened(image) as file:
        return _of_file(file, version, pixel_range)


def grey_or_colour(image: str | bytes, name: str) -> Any:
    """Return a file's path or content as a picture, with one channel if the file is a grey one.

    `name` is what an error calls it.
    """
    from PIL import Image

    with _opened(image, name) as file:
        colours = _of_file(file, 2, None)
        return colours.convert("L") if Image.getmodebase(file.mode) == "L" else colours


def _of_file(file: Any, version: int, pixel_range: Sequence[float] | None) -> Any:
    from PIL import ImageOps

    if version == 1 and _is_deep(file):
        pixels = np.asarray(file, float)
        return _of_array((pixels - pixels.min()) / (np.ptp(pixels) or 1), None)
    upright = ImageOps.exif_transpose(file)
    if _is_deep(file):
        return _of_deep(np.asarray(upright), pixel_range)
    if version > 1 and file.has_transparency_data:
        return _on_background(upright)
    return upright.convert("RGB")


def require_moderate_shape(image: Any, size: tuple[int, int]) -> None:
    """Refuse an image of this width and height if scaling it up could exhaust the memory."""
    if max(size) > _MOST_ELONGATED * min(size):
        name = image if isinstance(image, str) else "an array"
        raise UnreadableImageError(
            f"{name} is too narrow for the encoder, at {size[0]:,} × {size[1]:,} pixels; set "
            "encoder.image_size"
        )


def elongation(image: Any) -> float:
    """Return the ratio of an image's longer side to its shorter, or 1 if it cannot be opened."""
    try:
        if isinstance(image, str):
            with _opened(image) as file:
                sides = file.size
        else:
            sides = _channels_last(image).shape[:2]
    except UnreadableImageError:
        return 1.0
    return max(sides) / max(min(sides), 1)


def differs_from_version_1(path: str) -> bool:
    """Whether version 1 makes another picture of this file. Most need not be decoded to tell."""
    try:
        with _opened(path) as file:
            if not (_is_deep(file) or file.has_transparency_data):
                return False
        return picture(path, 1).tobytes() != picture(path, 2).tobytes()
    except UnreadableImageError:
        return True


@contextmanager
def _naming(name: str) -> Iterator[None]:
    """Turn any fault of one image into an error that names the image."""
    try:
        yield
    except ImportError:
        raise
    except FlDpError as error:
        raise UnreadableImageError(f"{name} {error}") from None
    except Exception as error:  # each format's decoder has its own kinds of error
        raise UnreadableImageError(f"{name} cannot be decoded ({first_line(error)})") from error


@contextmanager
def _opened(image: str | bytes, name: str = "") -> Iterator[Any]:
    from PIL import Image

    with _naming(name or str(image)), warnings.catch_warnings():
        # Pillow's warnings, as of a large image or of odd metadata, are of files that it can read.
        warnings.simplefilter("ignore")
        with Image.open(BytesIO(image) if isinstance(image, bytes) else image) as file:
            yield file


def _is_deep(file: Any) -> bool:
    """Whether a file's pixels have more than 8 bits, which `convert` would cut off."""
    return bool(file.mode.startswith(("I", "F")))


def _on_background(transparent: Any) -> Any:
    from PIL import Image

    background = Image.new("RGBA", transparent.size, _BACKGROUND)
    return Image.alpha_composite(background, transparent.convert("RGBA")).convert("RGB")


def _of_deep(pixels: np.ndarray, pixel_range: Sequence[float] | None) -> Any:
    """Read whole numbers as 16 bits, and others as an array's, unless a range is given."""
    if pixel_range is None and pixels.dtype.kind != "f":
        _require_within(pixels, _WHITE_OF_16_BITS)
        pixel_range = 0, _WHITE_OF_16_BITS
    return _of_array(pixels, pixel_range)


def _of_array(image: np.ndarray, pixel_range: Sequence[float] | None) -> Any:
    from PIL import Image

    image = _channels_last(image)
    if image.shape[2] not in (1, 3):
        raise FlDpError(f"has {image.shape[2]} channels, and needs 1 or 3")
    if not np.isfinite(image).all():
        raise FlDpError("holds NaN or infinity")
    if pixel_range is None:
        _require_within(image, 255)
        levels = image * (255 if image.max() <= 1 else 1)
    else:
        black, white = pixel_range
        levels = ((image.astype(np.float32) - black) / (white - black)).clip(0, 1) * 255
    pixels = np.round(levels).astype(np.uint8)
    return Image.fromarray(np.repeat(pixels, 3 // image.shape[2], axis=2))


def _channels_last(image: np.ndarray) -> np.ndarray:
    if image.ndim == 3 and image.shape[0] in (1, 3):
        return image.transpose(1, 2, 0)
    return image.reshape(*image.shape[:2], -1)


def _require_within(pixels: np.ndarray, white: int) -> None:
    if pixels.min() < -_ROUNDING or pixels.max() > white + 10 * _ROUNDING:
        raise FlDpError(
            f"has values from {pixels.min():g} to {pixels.max():g}, outside 0 to {white:,}; give "
            "those of black and white as encoder.pixel_range=[LOW,HIGH]"
        )
