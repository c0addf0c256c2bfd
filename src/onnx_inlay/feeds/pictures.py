"""Pictures in files, as arrays of bytes: height, width, and red-green-blue or grey."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnx_inlay.errors import InputError

_FORMATS = {".jpg": "JPEG", ".jpeg": "JPEG", ".png": "PNG", ".bmp": "BMP", ".webp": "WEBP"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_ON_ITS_SIDE = 5, 6, 7, 8
"""Of EXIF's orientations."""
CHANNELS = tuple(_MODES)
Size = tuple[int, int]
"""A height and a width."""


class PictureFile(NamedTuple):
    path: Path
    size: Size
    """As it is shown, upright."""


def is_picture(name: str) -> bool:
    return Path(name).suffix.lower() in _FORMATS and not name.startswith(".")


def open_picture(path: Path) -> PictureFile:
    """Read only its size."""
    from PIL import ExifTags

    with _opened(path) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in _ON_ITS_SIDE
        return PictureFile(path, image.size if is_turned else image.size[::-1])


def read_pixels(path: Path, channels: int) -> Any:
    """Turn it upright. Its own alpha is ignored, and a fourth channel is opaque."""
    from PIL import Image, ImageOps

    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
            image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
        opaque = image.convert("RGBA").convert("RGB")
        return np.atleast_3d(np.array(opaque.convert(_MODES[channels])))


def fitted(pixels: Any, size: Size, *, letterbox: bool) -> Any:
    """Stretch a picture to a size, or else keep its shape and pad it with black."""
    from PIL import Image

    own = pixels.shape[:2]
    if own == size:
        return pixels
    height, width = within(own, size) if letterbox else size
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    bilinear = Image.Resampling.BILINEAR
    resized = [np.asarray(plane.resize((width, height), bilinear)) for plane in planes]
    return np.pad(np.stack(resized, 2), [(0, size[0] - height), (0, size[1] - width), (0, 0)])


def within(size: Size, room: Size) -> Size:
    """Give the largest size of this shape that fits the room."""
    scale = min(room[0] / size[0], room[1] / size[1])
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def write_picture(path: Path, pixels: Any) -> None:
    from PIL import Image

    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3])
    image.save(path, _FORMATS[path.suffix.lower()], quality=95)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of damaged metadata, which we do not need
            with Image.open(path, formats=[*{*_FORMATS.values()}]) as image:
                yield image
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large: {error} Scale it down.") from None
    except UnidentifiedImageError:
        raise InputError(
            f"{path} is not a JPEG, PNG, BMP or WebP picture, whatever its name. Save it as one."
        ) from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}.") from None
