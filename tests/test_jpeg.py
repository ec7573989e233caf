"""The short way through a small JPEG gives what Pillow's whole reader gives."""

import io
import random

import numpy as np
import pytest
from PIL import ExifTags, Image

from reidkit import UsageError
from reidkit.data import Preprocessing, formats
from reidkit.data.decoding import decode_all, decode_batches
from reidkit.data.formats import read_image
from reidkit.data.jpeg import bare_jpeg

PICTURE = Image.fromarray(np.random.default_rng(0).integers(256, size=(21, 13, 3), dtype=np.uint8))


def jpeg(mode="RGB", **options):
    PICTURE.convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"comment": "a", "restart_marker_blocks": 1}]
)
def test_the_pixels_are_pillows(mode, options):
    data = jpeg(mode, **options)
    assert np.array_equal(bare_jpeg(data, 21 * 13), Image.open(io.BytesIO(data)))
    assert bare_jpeg(data, 21 * 13 - 1) is None


def test_a_file_with_more_in_it_is_left_to_the_whole_reader():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for data in (jpeg(exif=exif), jpeg(xmp=b'tiff:Orientation="6"'), jpeg("CMYK"), jpeg(keep_rgb=True), b""):
        assert bare_jpeg(data, 1000) is None


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused_as_by_the_whole_reader(tmp_path, monkeypatch):
    def outcome(small_file):
        monkeypatch.setattr(formats, "SMALL_FILE", small_file)
        try:
            return np.asarray(read_image(path)).tolist()
        except UsageError as error:
            return str(error)

    monkeypatch.setattr(formats, "MAX_PIXELS", 10_000)
    path, whole, rng, refused = tmp_path / "a.jpg", jpeg(), random.Random(0), 0
    cut = [whole[:length] for length in range(0, len(whole), 7)]
    changed = [whole[:place] + rng.randbytes(1) + whole[place + 1 :] for place in range(len(whole))]
    for data in cut + changed:
        path.write_bytes(data)
        found = outcome(2**16)
        assert found == outcome(0)
        refused += isinstance(found, str)
    assert len(cut) < refused < len(cut) + len(changed) / 2


@pytest.mark.parametrize("count", [3, 300])
def test_batches_keep_the_files_order(tmp_path, count):
    paths = [tmp_path / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        PICTURE.rotate(number).resize((13, 21 + number % 2)).save(path)
    wanted = np.stack([Image.open(path).resize((13, 21)) for path in paths])
    assert np.array_equal(decode_all(paths, Preprocessing((21, 13))), wanted)
    for size in (2, 32):
        assert np.array_equal(np.concatenate(list(decode_batches(paths, Preprocessing((21, 13)), size))), wanted)
