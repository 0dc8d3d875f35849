import fcntl
import mmap
import os
import signal
import struct
import zlib
from queue import SimpleQueue

import numpy as np
import pytest
from PIL import Image, ImageCms

from inferd.sdk import Closed, InvalidInput, LimitExceeded, Service
from inferd.sdk.vision import Frame, ImageClassifier
from tests.support import worker_pid
from tests.support.media import COLOURS, colour_model, mirror_model, nv12, seen

# No flip or turn leaves it as it is.
QUARTERS = np.array([[COLOURS["red"], COLOURS["green"]], [COLOURS["blue"], COLOURS["grey"]]], "u1")
PICTURE = QUARTERS.repeat(48, axis=0).repeat(64, axis=1)
GREY = np.asarray(Image.fromarray(PICTURE).convert("L"))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    colours = colour_model(folder / "colours.tflite", dtype="int8", scale=1 / 255, zero_point=-128)
    mirror = mirror_model(folder / "mirror.tflite", [1, 8, 8, 3])
    plugin = {"plugin": "image-classification"}
    engines = {
        "colours": {**plugin, "model": colours, "options": {"labels": list(COLOURS)}},
        "mirror": {**plugin, "model": mirror, "options": {"range": [0, 255]}},
        "probe": {"plugin": "probe"},
    }
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.fixture
def mirror(client):
    with ImageClassifier("mirror", client=client) as classifier:
        yield classifier


def assert_alike(mirror, image, clean, within=0):
    assert np.abs(seen(mirror, image) - seen(mirror, clean)).max() <= within


def padded(rows, stride):
    rows = rows.reshape(len(rows), -1)
    return np.pad(rows, [(0, 0), (0, stride - rows.shape[1])], constant_values=255)


@pytest.mark.parametrize("channel", ["zmq", "lane"])
def test_the_best_labels_come_first(client, channel):
    with ImageClassifier("colours", client=client, channel=channel) as classifier:
        assert (classifier.size, classifier.range) == ((8, 8), (0, 1))
        for class_id, (name, colour) in enumerate(COLOURS.items()):
            best = classifier.classify(np.full((30, 20, 3), colour, "uint8"))
            assert (best[0].label, best[0].class_id, len(best)) == (name, class_id, 4)
            assert best == sorted(best, key=lambda each: -each.score)
            assert sum(each.score for each in best) == pytest.approx(1)
        assert len(classifier.classify(PICTURE, top_k=np.int64(2))) == 2
    with pytest.raises(Closed):
        classifier.classify(PICTURE)


def test_the_model_sees_the_picture(mirror):
    np.testing.assert_array_equal(seen(mirror, PICTURE).reshape(8, 8, 3)[::7, ::7], QUARTERS)


def test_it_finds_the_installed_service_and_outlives_a_crash(service, client, monkeypatch):
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    deaths = SimpleQueue()
    with ImageClassifier("colours", on_service_dead=deaths.put) as classifier:
        before = classifier.classify(PICTURE)
        os.kill(worker_pid(client, "colours"), signal.SIGKILL)
        assert classifier.classify(PICTURE) == before
        assert deaths.get(timeout=30).scope == "worker"


def test_an_engine_of_another_plugin_is_refused(client):
    with pytest.raises(InvalidInput, match="runs probe, not image-classification"):
        ImageClassifier("probe", client=client)


@pytest.mark.parametrize(
    ("format", "rows", "clean", "within"),
    [
        ("rgb", PICTURE, PICTURE, 0),
        ("bgr", PICTURE[..., ::-1], PICTURE, 0),
        ("grey", GREY, GREY, 0),
        ("nv12", nv12(PICTURE), PICTURE, 3),
    ],
)
def test_a_frame_in_a_ring_with_padded_rows(client, mirror, format, rows, clean, within):
    raw = padded(rows, 400).tobytes()
    with client.alloc(2 * len(raw)) as ring:
        ring.data[:] = bytes(len(raw)) + raw
        frame = Frame(ring.view(len(raw), len(raw)), format, 128, 96, stride=400)
        assert_alike(mirror, frame, clean, within)
    unpadded_end = raw[: rows[0].size - 400]
    assert_alike(mirror, Frame(unpadded_end, format, 128, 96, 400), clean, within)
    assert_alike(mirror, Frame(rows, format, 128, 96), clean, within)


def test_a_frame_that_a_driver_has_mapped(mirror):
    with mmap.mmap(-1, PICTURE.size) as mapped:
        mapped.write(PICTURE.tobytes())
        assert_alike(mirror, Frame(mapped, "rgb", 128, 96), PICTURE)


def test_a_frame_in_a_sealed_memfd(client, mirror):
    with os.fdopen(os.memfd_create("frame", os.MFD_ALLOW_SEALING), "wb", buffering=0) as file:
        file.write(nv12(PICTURE))
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
        with client.attach(file.fileno()) as pixels:
            assert_alike(mirror, Frame(pixels, "nv12", 128, 96), PICTURE, 3)


def test_nv12_in_its_other_forms(mirror):
    full = Frame(nv12(PICTURE, full=True), "nv12", 128, 96, full_range=True)
    hd = Frame(nv12(PICTURE, 0.2126, 0.0722), "nv12", 128, 96, matrix="bt709")
    spaced = np.insert(nv12(PICTURE), [96] * 8, 0, axis=0)
    apart = Frame(spaced, "nv12", 128, 96, uv_offset=104 * 128)
    for frame in (full, hd, apart):
        assert_alike(mirror, frame, PICTURE, 3)
    odd = Frame(nv12(PICTURE), "nv12", 127, 95, 128, uv_offset=96 * 128)
    assert_alike(mirror, odd, PICTURE[:95, :127], 8)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (Frame(bytes(47), "rgb", 4, 4), "rgb frame of 4 x 4 needs 48 bytes, and has 47"),
        (Frame(bytes(64), "rgb", 4, 4), "takes 48 bytes, and has 64.*give its stride"),
        (Frame(bytes(64), "rgb", 4, 4, stride=4), "rows of 12 bytes, and a stride of only 4"),
        (Frame(bytes(36), "nv12", 4, 4, stride=4), "give its uv_offset and uv_stride as"),
        (Frame(bytes(24), "nv12", 4, 4, uv_offset=8), "inside the brightness plane"),
        (Frame(PICTURE, "bgr", 96, 128), r"rows of 288 bytes, unlike its array \(96, 128, 3\)"),
        (Frame(bytes(32), "p010", 4, 4), r"'p010' - at `\$.format"),
        (Frame(b"", "rgb", 0, 4), r">= 1 - at `\$.width"),
        (Frame(np.zeros(48, "int16"), "rgb", 4, 4), "uint8, not int16"),
        (Frame("cat.png", "rgb", 4, 4), "a buffer, not str"),
        (PICTURE / 255, "uint8 or uint16, not float64"),
        (PICTURE.transpose(2, 0, 1), r"not \(3, 96, 128\)"),
        (PICTURE[:0], r"not \(0, 128, 3\)"),
        (bytes(48), "or a Frame, not bytes"),
    ],
)
def test_pixels_of_an_unclear_form_are_refused(mirror, image, message):
    with pytest.raises(InvalidInput, match=message):
        mirror.classify(image)


def test_a_frame_past_the_limit_is_refused(mirror):
    with pytest.raises(LimitExceeded, match="10000 x 10000 pixels, past the limit of 67108864"):
        mirror.classify(Frame(b"", "grey", 10_000, 10_000))


def test_the_plugin_says_what_it_takes(client):
    with client.prepare("mirror") as session, pytest.raises(InvalidInput, match="and a map"):
        session.infer(PICTURE)


@pytest.mark.parametrize(
    ("name", "mode", "within"),
    [
        ("a.png", "RGBA", 0),
        ("a.png", "P", 0),
        ("a.gif", "P", 0),
        ("a.bmp", "RGB", 0),
        ("a.ppm", "RGB", 0),
        ("a.tif", "CMYK", 0),
        ("a.webp", "RGB", 8),
        ("A.JPG", "RGB", 8),
        ("a.jpg", "CMYK", 8),
    ],
)
def test_ordinary_files_look_the_same(mirror, tmp_path, name, mode, within):
    image = Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE)
    image.save(tmp_path / name)
    assert_alike(mirror, tmp_path / name, PICTURE, within)
    assert_alike(mirror, image, PICTURE)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_grey_looks_the_same_in_8_and_16_bits(mirror, tmp_path, name):
    for pixels in (GREY, GREY.astype("uint16") * 257):
        Image.fromarray(pixels).save(tmp_path / name)
        assert_alike(mirror, str(tmp_path / name), np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(mirror, tmp_path, name, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(PICTURE, turns)).save(tmp_path / name, exif=exif)
    assert_alike(mirror, tmp_path / name, PICTURE, 8)


@pytest.mark.parametrize(
    ("name", "mode"), [("a.jpg", "RGB"), ("a.png", "RGBA"), ("a.png", "P"), ("a.tif", "RGB")]
)
def test_a_colour_profile_is_applied(mirror, tmp_path, name, mode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    stored = Image.fromarray(PICTURE[..., ::-1]).convert(mode, palette=Image.Palette.ADAPTIVE)
    stored.save(tmp_path / name, icc_profile=swapped)
    assert_alike(mirror, tmp_path / name, PICTURE, 8)
    Image.fromarray(GREY).save(tmp_path / name, icc_profile=swapped)  # which is not for grey
    assert_alike(mirror, tmp_path / name, GREY, 8)
    stored.save(tmp_path / name, icc_profile=b"broken")
    assert_alike(mirror, tmp_path / name, PICTURE[..., ::-1], 8)


def test_what_is_transparent_is_white(mirror, tmp_path):
    hidden = (COLOURS["red"] == PICTURE).all(axis=2, keepdims=True)
    alpha = np.where(hidden, 0, 255).astype("uint8")
    shown = np.where(hidden, 255, PICTURE).astype("uint8")
    assert_alike(mirror, Image.fromarray(np.dstack([PICTURE, alpha])), shown)
    palette = Image.fromarray(PICTURE).quantize(4)
    palette.save(tmp_path / "a.png", transparency=palette.getpixel((0, 0)))
    assert_alike(mirror, tmp_path / "a.png", shown)
    assert set(seen(mirror, Image.new("LA", (4, 4), (0, 51)))) == {204}


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("a.png", lambda raw: raw[: len(raw) // 2], "truncated"),
        ("a.jpg", lambda raw: raw[:-200], "truncated"),
        ("a.bmp", lambda raw: raw[:1000], "truncated"),
        ("a.png", lambda raw: b"", "no picture in a format"),
        ("a.jpg", lambda raw: b"<html>Not found</html>", "no picture in a format"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(mirror, tmp_path, name, damage, message):
    Image.fromarray(PICTURE).save(path := tmp_path / name)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InvalidInput, match=message) as caught:
        mirror.classify(path)
    assert str(path) in str(caught.value)


def test_so_is_a_missing_file_and_one_of_floats(mirror, tmp_path):
    with pytest.raises(InvalidInput, match=r"cannot read .*a\.tif: No such file"):
        mirror.classify(tmp_path / "a.tif")
    Image.fromarray(GREY.astype("float32")).save(tmp_path / "a.tif")
    with pytest.raises(InvalidInput, match=r"a\.tif .* 32 bits"):
        mirror.classify(tmp_path / "a.tif")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_a_file_past_the_limit_is_refused_before_it_is_decoded(mirror, tmp_path, side):
    Image.fromarray(PICTURE).save(path := tmp_path / "a.png")
    raw = bytearray(path.read_bytes())
    struct.pack_into(">II", raw, 16, side, side)
    struct.pack_into(">I", raw, 29, zlib.crc32(raw[12:29]))
    path.write_bytes(raw)
    with pytest.raises(LimitExceeded, match=r"a\.png has .* limit of 67108864"):
        mirror.classify(path)
