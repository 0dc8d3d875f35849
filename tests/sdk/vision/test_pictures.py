"""Whatever the file's form, the pixels are those that a viewer shows."""

import struct

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from inferd.sdk import InvalidInput
from inferd.sdk.vision import is_picture, to_frame

PICTURE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), "uint8")


def directory(tags):
    """A little-endian TIFF directory. Each tag has a type and a value that fits in it."""
    rows = [
        struct.pack("<HHII", tag, kind, 1, value) for tag, (kind, value) in sorted(tags.items())
    ]
    return struct.pack("<H", len(rows)) + b"".join(rows) + bytes(4)


def grey_tiff(path, samples, bits, photometric=1, signed=False):
    """One row of four samples."""
    if bits == 16:
        row = struct.pack("<4H", *samples)
    else:
        row = int("".join(f"{each:0{bits}b}" for each in samples), 2).to_bytes(bits // 2)
    values = {256: 4, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(row)}
    tags = {tag: (3, value) for tag, value in {**values, 339: 1 + signed}.items()}
    path.write_bytes(b"II*\0" + struct.pack("<I", 16) + row.ljust(8, b"\0") + directory(tags))
    return path


def shown(image):
    return np.squeeze(to_frame(image).data)


@pytest.mark.parametrize(
    ("bits", "photometric"),
    [(2, 1), (2, 0), (4, 1), (4, 0), (8, 1), (8, 0), (12, 1), (16, 1), (16, 0)],
)
def test_a_tiff_of_any_depth_goes_from_black_to_white(tmp_path, bits, photometric):
    samples = [(2**bits - 1) * third // 3 for third in range(4)]
    path = grey_tiff(tmp_path / "a.tif", samples[:: 1 if photometric else -1], bits, photometric)
    assert shown(path).tolist() == [0, 85, 170, 255]
    with Image.open(path) as image:
        assert shown(image).tolist() == [0, 85, 170, 255]


@pytest.mark.parametrize("bits", [8, 16])
def test_signed_samples_are_refused(tmp_path, bits):
    with pytest.raises(InvalidInput, match=r"a\.tif .* signed"):
        shown(grey_tiff(tmp_path / "a.tif", [0, 1, 2, 3], bits, signed=True))


def test_a_pillow_image_that_is_closed_or_cut_short_is_refused(tmp_path):
    Image.fromarray(PICTURE).save(path := tmp_path / "a.png")
    with Image.open(path) as unread, Image.open(path) as closed:
        closed.load()
        closed.close()
    path.write_bytes(path.read_bytes()[:60])
    with Image.open(path) as cut:
        for image in (unread, closed, cut):
            with pytest.raises(InvalidInput, match="the Pillow image is closed or damaged"):
                shown(image)


@pytest.mark.parametrize("white", [3, 1023, 4095])
def test_a_pgm_states_its_white(tmp_path, white):
    (tmp_path / "a.pgm").write_text(f"P2 3 1 {white} 0 {white // 3} {white}\n")
    assert shown(tmp_path / "a.pgm").tolist() == [0, 85, 255]


def test_a_png_with_a_transparent_grey_of_16_bits(tmp_path):
    Image.fromarray(np.array([[0, 1, 0x5555]], "uint16")).save(tmp_path / "a.png", transparency=1)
    assert shown(tmp_path / "a.png").tolist() == [0, 255, 85]


@pytest.mark.parametrize(("gamma", "wanted"), [(100_000, 136), (45_455, 64)])
def test_a_png_with_a_gamma_of_its_own(tmp_path, gamma, wanted):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", gamma))
    Image.new("L", (1, 1), 64).save(tmp_path / "a.png", pnginfo=chunks)
    assert shown(tmp_path / "a.png") == wanted


@pytest.mark.parametrize("mode", ["YCbCr", "LAB", "RGBa", "HSV", "RGBX"])
def test_other_colour_spaces(mode):
    image = Image.fromarray(PICTURE).convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    assert np.abs(shown(image) - PICTURE.astype(int)).mean() < 2


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(PICTURE).save(tmp_path / name, exif=exif, lossless=True)
    with (tmp_path / name).open("rb") as file, Image.open(file) as image:
        np.testing.assert_array_equal(shown(tmp_path / name), ImageOps.exif_transpose(image))


def test_a_tag_that_is_not_about_the_picture_is_never_in_the_way(tmp_path):
    # The GPS directory has an altitude of -5 as a signed fraction, which the standard forbids.
    main = directory({274: (3, 6), 0x8825: (4, 38)})
    exif = b"Exif\0\0II*\0\x08\0\0\0" + main + directory({6: (10, 56)})
    exif += struct.pack("<ii", -5, 1)
    for name, tags in {"plain": b"", "odd": exif, "broken": b"Exif\0\0nonsense"}.items():
        Image.fromarray(PICTURE).save(tmp_path / f"{name}.jpg", exif=tags)
    plain = shown(tmp_path / "plain.jpg")
    np.testing.assert_array_equal(shown(tmp_path / "odd.jpg"), np.rot90(plain, -1))
    np.testing.assert_array_equal(shown(tmp_path / "broken.jpg"), plain)


@pytest.mark.parametrize(
    ("name", "format", "picture"),
    [
        ("a.jfif", "JPEG", True),
        ("download", "PNG", True),
        ("a.tga", "TGA", True),
        ("a.pcx", "PCX", True),
        ("a.dat", "TGA", False),  # it has no signature, so a tensor could pass for one
        ("a.bin", "PNG", False),
        ("a.eps", "EPS", False),  # for which Pillow would start Ghostscript
    ],
)
def test_a_picture_is_known_by_its_contents(tmp_path, name, format, picture):
    Image.fromarray(PICTURE).save(tmp_path / name, format)
    assert is_picture(tmp_path / name) == picture
    if format == "EPS":
        with pytest.raises(InvalidInput, match="no picture in a format"):
            shown(tmp_path / name)
    else:
        assert shown(tmp_path / name).shape == PICTURE.shape
