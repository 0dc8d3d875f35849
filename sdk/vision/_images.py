"""From pictures as people hold them to 8-bit grey or RGB."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.sdk._extras import require

MAX_PIXELS = 2**26

# Pillow knows many more, and for some of them it starts other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

Pixels = NDArray[np.uint8]


def check_size(what: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise LimitExceeded(f"{what} has {width} x {height} pixels, past the limit of {MAX_PIXELS}")


def read_image(path: Path, least: int) -> Pixels:
    """A JPEG is decoded at a fraction of its size, if that leaves `least` pixels to a side."""
    pillow = require("PIL.Image", "vision")
    try:
        with path.open("rb") as file, pillow.open(file, formats=_FORMATS) as image:
            check_size(path, *image.size)
            image.draft(None, (least, least))
            return from_pillow(image)
    except LimitExceeded:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise LimitExceeded(f"{path} has more pixels than the limit of {MAX_PIXELS}") from None
    except pillow.UnidentifiedImageError:
        raise InvalidInput(f"{path} is in none of the formats {', '.join(_FORMATS)}") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
        raise InvalidInput(f"{path} is not a usable image: {error}") from None


def from_pillow(image: Any) -> Pixels:
    """As a viewer shows it: upright, in sRGB, and on white."""
    # Pillow gives a PGM of 16 bits the same mode as 32-bit integers, which have no agreed white.
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG"))
    if image.mode in ("I", "F") and not deep:
        raise InvalidInput("its samples have 32 bits and no agreed white; save it with 8 or 16")
    image = require("PIL.ImageOps", "vision").exif_transpose(image)
    profile = image.info.get("icc_profile")
    if deep:  # which `convert` would clip, and not scale
        image = require("PIL.Image", "vision").fromarray((np.asarray(image) >> 8).astype(np.uint8))
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if not image.has_transparency_data:
        return from_array(_srgb(image, mode, profile))
    image = image.convert("RGBA")
    return from_array(np.dstack([_srgb(image, mode, profile), image.getchannel("A")]))


def _srgb(image: Any, mode: str, profile: bytes | None) -> Pixels:
    """`mode` is the one that the profile describes. Like a viewer, pass over one that does not."""
    image = image if image.mode == mode else image.convert(mode)
    if profile:
        cms = require("PIL.ImageCms", "vision")
        with suppress(cms.PyCMSError):
            srgb = cms.createProfile("sRGB")
            image = cms.profileToProfile(image, BytesIO(profile), srgb, outputMode="RGB")
    return np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)


def from_array(array: NDArray[Any]) -> Pixels:
    """The result has a last axis of 1 or 3. An array that is so already is not copied."""
    if array.dtype.name not in ("uint8", "uint16"):
        raise InvalidInput(
            f"pixels are uint8 or uint16, not {array.dtype}, whose range could be anything"
        )
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise InvalidInput(
            f"an image has the shape (height, width), or a third axis of 1 to 4, not {array.shape}"
        )
    check_size("the array", pixels.shape[1], pixels.shape[0])
    if pixels.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.shape[2] % 2 == 0:
        ink = np.multiply(~pixels[..., :-1], pixels[..., -1:], dtype=np.uint16)
        ink //= 255
        pixels = ~ink.astype(np.uint8)
    return pixels
