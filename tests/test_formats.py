import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from reidkit import UsageError
from reidkit.data.formats import read_image

PICTURE = np.kron(np.random.default_rng(0).integers(256, size=(4, 2, 3)), np.ones((16, 16, 1))).astype(np.uint8)
RAMP = np.arange(64 * 32).reshape(64, 32) % 200
THERMAL = (29_500 + RAMP).astype(np.uint16)
"""Its range is less than one step of the high byte."""


def read(path):
    return np.asarray(read_image(path)).astype(int)


def deep_png(path, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def deep_tiff(path, values, order, compressed):
    body = values.astype(f"{order}u2").tobytes()
    body = zlib.compress(body) if compressed else body
    tags = {256: values.shape[1], 257: len(values), 258: 16, 259: 8 if compressed else 1, 262: 2, 273: 8, 277: 3}
    tags |= {278: len(values), 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(body))
    path.write_bytes(start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def assert_spans_the_range(pixels):
    assert pixels.shape == (64, 32, 3) and (pixels.min(), pixels.max()) == (0, 255)
    assert np.corrcoef(pixels[..., 0].ravel(), RAMP.ravel())[0, 1] > 0.999


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif"])
def test_each_format_gives_the_picture(tmp_path, suffix):
    Image.fromarray(PICTURE).save(
        tmp_path / f"a.{suffix}", **{"jpg": {"subsampling": 0}}.get(suffix, {}), lossless=True
    )
    assert np.abs(read(tmp_path / f"a.{suffix}") - PICTURE).max() <= (4 if suffix == "jpg" else 0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_exif_rotation_is_applied_once(tmp_path, suffix):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / f"a.{suffix}", exif=exif, lossless=True)
    assert np.abs(read(tmp_path / f"a.{suffix}") - PICTURE).mean() < 8


@pytest.mark.parametrize("mode", ["P", "L", "1", "CMYK", "LA", "RGBA"])
def test_each_mode_becomes_rgb(tmp_path, mode):
    image = Image.fromarray(PICTURE).convert(mode)
    image.save(tmp_path / "a.tif")
    assert (read(tmp_path / "a.tif") == np.asarray(image.convert("RGB"))).all()


@pytest.mark.parametrize("palette", [False, True])
def test_what_lies_under_transparency_does_not_show(tmp_path, palette):
    opacity = np.where(np.arange(64)[:, None, None] < 32, 255, 0) * np.ones((64, 32, 1), int)
    image = Image.fromarray(np.concatenate([PICTURE, opacity], axis=2).astype(np.uint8))
    (image.quantize(16) if palette else image).save(tmp_path / "a.png")
    pixels = read(tmp_path / "a.png")
    assert (pixels[:32] == PICTURE[:32]).all() and not pixels[32:].any()


@pytest.mark.parametrize(
    ("suffix", "kind"), [("png", "<u2"), ("tif", "<u2"), ("tif", ">u2"), ("tif", "i4"), ("tif", "f4")]
)
def test_a_narrow_thermal_frame_is_stretched(tmp_path, suffix, kind):
    Image.fromarray(THERMAL.astype(kind)).save(tmp_path / f"a.{suffix}")
    assert_spans_the_range(read(tmp_path / f"a.{suffix}"))


@pytest.mark.parametrize("form", ["png", "png with alpha", "<", ">", "< deflated", "> deflated"])
def test_so_is_one_stored_in_three_channels(tmp_path, form):
    values, path = np.stack([THERMAL] * 3, axis=2), tmp_path / "a"
    if form.startswith("png"):
        deep_png(path, np.dstack([values, np.full_like(THERMAL, 65535)]) if "alpha" in form else values)
    else:
        deep_tiff(path, values, form[0], "deflated" in form)
    assert_spans_the_range(read(path))


def test_dead_pixels_and_small_hot_spots_leave_a_frame_usable(tmp_path):
    values = THERMAL.astype(np.float32)
    values[0, :3] = np.nan, np.inf, 0
    Image.fromarray(values).save(tmp_path / "dead.tif")
    assert np.abs(read(tmp_path / "dead.tif")[1:, :, 0] - RAMP[1:] * 255 / 199).max() < 3
    spot = np.full((64, 32), 30_000, np.uint16)
    spot[5, 5] += 9
    Image.fromarray(spot).save(tmp_path / "spot.png")
    assert read(tmp_path / "spot.png").sum() == 3 * 255


def test_what_cannot_be_read_is_named(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "whole.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "whole.jpg").read_bytes()[:-80])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "folder.jpg").mkdir()
    Image.fromarray(PICTURE).save(tmp_path / "program.jpg", "EPS")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    tifffile.imwrite(tmp_path / "ink.tif", np.dstack([THERMAL] * 4), photometric="separated")
    tifffile.imwrite(tmp_path / "cut.tif", THERMAL)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:-80])
    (tmp_path / "deep.ppm").write_bytes(b"P6 32 64 65535 " + np.dstack([THERMAL] * 3).astype(">u2").tobytes())
    causes = {"cut.jpg": "runcated", "empty.jpg": "identify", "folder.jpg": "no such file", "program.jpg": "identify"}
    for name, cause in (
        causes | {"huge.png": "over the limit", "ink.tif": "grey or RGB", "cut.tif": "read", "deep.ppm": "16-bit"}
    ).items():
        with pytest.raises(UsageError, match=f"{name}.*{cause}"):
            read_image(tmp_path / name)


def every_way(path):
    yield from (path, str(path))
    try:
        opened = [Image.open(path), Image.open(io.BytesIO(path.read_bytes())), Image.open(path)]
        opened[2].load()
    except (OSError, ValueError):  # Pillow cannot open this kind at all.
        return
    yield from opened * 2


@pytest.mark.parametrize("kind", ["<u2", ">u2", "i2", "u4", "<f4", ">f4", "f8"])
@pytest.mark.parametrize("layout", ["grey", "white is zero", "rgb", "planar", "alpha", "turned"])
def test_one_picture_gives_the_same_pixels_however_it_is_stored_or_passed(tmp_path, kind, layout):
    expected, values = read(Image.fromarray(THERMAL)), THERMAL.astype(kind)
    white = 1 if "f" in kind else np.iinfo(kind).max
    stored, options = {
        "grey": (values, {}),
        "white is zero": (white - values, {"photometric": "miniswhite"}),
        "rgb": (np.dstack([values] * 3), {"photometric": "rgb"}),
        "planar": (np.stack([values] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        "alpha": (np.dstack([values, np.full_like(values, white)]), {"extrasamples": ["unassalpha"]}),
        "turned": (np.rot90(values), {"extratags": [(274, "H", 1, 6)]}),
    }[layout]
    for storage in ({}, {"compression": "lzw", "rowsperstrip": 7}, {"compression": "zlib", "tile": (16, 16)}):
        tifffile.imwrite(tmp_path / "a.tif", stored.astype(kind), **options, **storage)
        for source in every_way(tmp_path / "a.tif"):
            assert (read(source) == expected).all()


@pytest.mark.parametrize(("channels", "alpha"), [(1, 0), (1, 1), (3, 0), (3, 1)])
def test_so_does_a_deep_png(tmp_path, channels, alpha):
    deep_png(tmp_path / "a.png", np.dstack([THERMAL] * channels + [np.full_like(THERMAL, 65535)] * alpha))
    for source in every_way(tmp_path / "a.png"):
        assert (read(source) == read(Image.fromarray(THERMAL))).all()


def test_an_8_bit_picture_is_the_same_in_a_deeper_file(tmp_path):
    dim = PICTURE // 3 + 40
    for values in (dim.astype(np.uint16) * 257, dim.astype(np.float32) / 255):
        tifffile.imwrite(tmp_path / "a.tif", values, photometric="rgb")
        assert (read(tmp_path / "a.tif") == dim).all()


def test_an_image_that_was_drawn_on_is_not_read_from_its_file(tmp_path):
    Image.fromarray(THERMAL).save(tmp_path / "a.png")
    image = Image.open(tmp_path / "a.png")
    image.paste(Image.fromarray(THERMAL[::-1]))
    assert (read(image) == read(tmp_path / "a.png")[::-1]).all()


@pytest.mark.parametrize("size", [(0, 9), (9, 0)])
def test_an_empty_crop_is_refused(size):
    with pytest.raises(UsageError, match="no pixels"):
        read_image(Image.new("RGB", size))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", ["png", "webp"])
@pytest.mark.parametrize("exif", [b"not a header", b"II*\0\xff"])
def test_damaged_exif_leaves_the_picture(tmp_path, suffix, exif):
    Image.fromarray(PICTURE).save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0" + exif, lossless=True)
    for source in every_way(tmp_path / f"a.{suffix}"):
        assert (read(source) == PICTURE).all()


def test_8_bit_files_do_not_load_the_deep_decoders(tmp_path):
    Image.fromarray(PICTURE).save(tmp_path / "a.tif")
    code = "import sys; from reidkit.data.formats import read_image; read_image(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.tif"], text=True).split()
    assert "PIL" in modules and not {"tifffile", "imagecodecs"} & set(modules)


def test_a_deep_tiff_that_pillow_has_spoilt_is_refused():
    tifffile.imwrite(buffer := io.BytesIO(), THERMAL, photometric="miniswhite")
    image = Image.open(buffer)
    image.load()
    with pytest.raises(UsageError, match="Pass the file's path"):
        read_image(image)
