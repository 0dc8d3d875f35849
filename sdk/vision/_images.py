"""From pictures as people hold them to 8-bit grey or RGB."""

from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded
from inferd.sdk.extras import require

MAX_PIXELS = 2**26

# Of what Pillow opens: those for which it starts other programs, and those that it cannot decode.
_REFUSED = ("EPS", "IPTC", "WMF", "BUFR", "GRIB", "HDF5", "MPEG")
# Their first bytes are unmistakable. Raw tensors could pass for several of the others.
_SIGNED = ("JPEG", "PNG", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "BMP", "QOI")
_SUFFIXES = ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .ppm .pgm .avif .heic .heif .jxl"

_BITS, _PHOTOMETRIC, _ORIENTATION, _SAMPLE_FORMAT = 258, 262, 274, 339  # tags of TIFF and EXIF
_WHITE_IS_ZERO, _SIGNED_SAMPLES = 0, 2

Pixels = NDArray[np.uint8]


def check_size(what: object, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise LimitExceeded(f"{what} has {width} x {height} pixels, past the limit of {MAX_PIXELS}")


def is_picture(path: Path) -> bool:
    """By a usual suffix, or by what Pillow finds in it. A .bin or .raw file is never one."""
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES.split():
        return True
    if suffix in (".npy", ".bin", ".raw", ".pcm") or not path.is_file():
        return False
    with suppress(Exception):  # no Pillow, or any error of any decoder
        pillow = require("PIL.Image", "vision")
        named = pillow.registered_extensions().get(suffix)
        formats = [each for each in _formats(pillow) if each in (*_SIGNED, named)]
        with pillow.open(path, formats=formats):
            return True
    return False


def _formats(pillow: Any) -> list[str]:
    pillow.init()
    return [each for each in pillow.ID if each not in _REFUSED]


def read_image(path: Path, least: int | None = None) -> tuple[Pixels, tuple[int, int]]:
    """The pixels, and the width and height of the upright picture.

    A JPEG is decoded at a fraction of that, if it leaves `least` pixels to a side.
    """
    pillow = require("PIL.Image", "vision")
    try:
        with path.open("rb") as file, pillow.open(file, formats=_formats(pillow)) as image:
            check_size(path, *(size := image.size))
            if least:
                image.draft(None, (least, least))
            whole, pixels = image.size == size, _as_shown(image)
            if whole:
                return pixels, (pixels.shape[1], pixels.shape[0])
            return pixels, size[::-1] if _orientation(image) > 4 else size
    except LimitExceeded:
        raise
    except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
        raise LimitExceeded(f"{path} has more pixels than the limit of {MAX_PIXELS}") from None
    except pillow.UnidentifiedImageError:
        raise InvalidInput(f"{path} is no picture in a format that inferd reads") from None
    except Exception as error:  # each of Pillow's decoders has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
        raise InvalidInput(f"{path} is not a usable image: {error}") from None


def from_pillow(image: Any) -> Pixels:
    check_size("the image", *image.size)
    try:
        return _as_shown(image)
    except InferdError:
        raise
    except Exception as error:  # Pillow reads a file only when it needs the pixels
        raise InvalidInput(f"the Pillow image is closed or damaged: {error!r}") from None


def _as_shown(image: Any) -> Pixels:
    """Upright, in sRGB, and on white."""
    pillow = require("PIL.Image", "vision")
    image.load()  # which turns a TIFF upright, and takes the tag away
    orientation, info = _orientation(image), image.info
    tags = getattr(image, "tag_v2", {})
    if _SIGNED_SAMPLES in tags.get(_SAMPLE_FORMAT, ()):
        raise InvalidInput("its samples are signed and have no agreed black; save it unsigned")
    # Pillow gives a PGM of 16 bits the same mode as 32-bit integers, which have no agreed white.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        image = pillow.fromarray(_deep_grey(np.asarray(image), tags, info.get("transparency")))
    elif image.mode in ("I", "F"):
        raise InvalidInput("its samples have 32 bits and no agreed white; save it with 8 or 16")
    elif image.mode in ("La", "RGBa"):  # with colours that have been multiplied by alpha
        image = image.convert(image.mode.upper())
    alpha = None
    if image.has_transparency_data:
        alpha = (image := image.convert("LA" if image.mode == "LA" else "RGBA")).getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    pixels = _srgb(image, mode, info.get("icc_profile"))
    # A PNG's own gamma gives way to a profile. One near 1 / 2.2 stands for sRGB.
    gamma = 2.2 * info.get("gamma", 0) if info.keys().isdisjoint(("icc_profile", "srgb")) else 0
    if gamma and abs(gamma - 1) > 0.05:
        pixels = np.rint(255 * np.linspace(0, 1, 256) ** (1 / gamma)).astype(np.uint8)[pixels]
    pixels = from_array(pixels)
    if alpha is not None and alpha.getextrema()[0] < 255:
        ink = np.multiply(~pixels, np.asarray(alpha)[..., None], dtype=np.uint16)
        ink //= 255
        pixels = ~ink.astype(np.uint8)
    mirrored = pixels[:, ::-1] if orientation in (2, 4, 5, 7) else pixels
    return np.rot90(mirrored, (0, 0, 2, 2, 1, 3, 3, 1)[orientation - 1])


def _orientation(image: Any) -> int:
    """From 1 to 8. No other tag is read, so none can be in the way."""
    with suppress(Exception):  # a viewer shows a picture with broken EXIF as it is stored
        if (value := image.getexif().get(_ORIENTATION)) in range(1, 9):
            return int(value)
    return 1


def _deep_grey(samples: NDArray[Any], tags: Any, transparent: int | None) -> Pixels:
    """Pillow leaves these as they are stored, and its `convert` would clip them."""
    (bits, *_) = tags.get(_BITS, (16,))
    grey: Pixels = (samples >> (bits - 8)).astype(np.uint8)
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = ~grey
    if transparent is not None:
        grey[samples == transparent] = 255
    return grey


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
    """The result has bytes, and a third axis. An array of bytes is not copied."""
    if array.dtype.kind != "u" or array.itemsize > 2:
        raise InvalidInput(
            f"pixels are uint8 or uint16, not {array.dtype}, whose range could be anything"
        )
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise InvalidInput(
            f"an image has the shape (height, width), or a third axis of 1 to 4, not {array.shape}"
        )
    check_size("the array", pixels.shape[1], pixels.shape[0])
    return (pixels >> 8).astype(np.uint8) if pixels.itemsize == 2 else pixels


def check_spare_channel(pixels: Pixels) -> None:
    """Refuse an array's second or fourth channel, unless leaving it out is right whatever it is.

    An array cannot say whether that is alpha, padding, or a part of another format. If it is
    opaque it changes nothing, and a fourth that is all 0 would leave no picture to show.
    """
    if pixels.shape[2] == 2 and pixels[..., 1].min() < 255:
        raise InvalidInput(
            "the array's second channel could be alpha, or colours; give a Frame of the format "
            '"yuyv" or "uyvy", or for alpha a Pillow image'
        )
    if pixels.shape[2] == 4:
        # The fourth byte is the highest of a word, and whole words are much faster to scan.
        words = np.ascontiguousarray(pixels).view("<u4")
        if words.min() >> 24 < 255 and words.max() >> 24 > 0:
            raise InvalidInput(
                "the array's fourth channel could be alpha, padding or a colour; give a Frame of "
                'the format "rgbx", "bgrx", "xrgb" or "xbgr", or for alpha a Pillow image'
            )
