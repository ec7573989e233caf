import hashlib
import os
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from reidkit import UsageError
from reidkit.data import Dataset, ImageSet, Preprocessing, Record, decoding
from reidkit.data.datasets.regdb import RegDB
from reidkit.data.datasets.sysu import SysuMM01
from reidkit.data.layout import read_path_list
from reidkit.data.toy import Toy, tree, write_toy
from support import assert_near, write_regdb

SMALL = Preprocessing((32, 16))


@pytest.fixture
def regdb(tmp_path, toy_root):
    return write_regdb(tmp_path / "RegDB", toy_root)


def lists(dataset):
    return dataset.train, dataset.query, dataset.gallery


def test_sysu_trains_on_train_and_val_and_warns_of_a_subset(toy_root, caplog):
    dataset = SysuMM01(toy_root).read()
    assert Counter((r.modality, r.camera in (3, 6)) for r in dataset.train) == {
        ("visible", False): 64,
        ("infrared", True): 32,
    }
    assert {(record.path[5:9], record.identity) for record in dataset.train} == {(f"{n + 1:04d}", n) for n in range(8)}
    assert {record.identity for record in dataset.test} == {9, 10, 11, 12}
    assert "64 visible training images (expected 22,258)" in caplog.text


def test_sysu_as_unzipped_and_littered_reads_the_same(toy_root, tmp_path):
    root = shutil.copytree(toy_root, tmp_path / "my cam3 files" / "SYSU-MM01" / "ori_data")
    for name in ("cam1/0001/Thumbs.db", "cam1/0001/._0001.jpg", "cam3/0777/0001.jpg", "rgb_modify/query/1_c1_0001.jpg"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    shutil.copytree(toy_root, tmp_path / "my cam3 files" / "__MACOSX" / "ori_data")
    (root / "exp" / "test_id.txt").write_bytes(b"\xef\xbb\xbf12, 9,11,10, \r\n\r\n")
    assert lists(SysuMM01(tmp_path / "my cam3 files").read()) == lists(SysuMM01(toy_root).read())


def test_sysu_names_what_is_wrong_with_a_copy(toy_root, tmp_path):
    with pytest.raises(UsageError, match="does not hold SYSU-MM01"):
        SysuMM01(tmp_path).read()
    root = shutil.copytree(toy_root, tmp_path / "copy")
    for text, message in (("1,9", r"identities \[1\] for both"), ("9,ten", "holds 'ten'"), ("500", "no query images")):
        (root / "exp" / "test_id.txt").write_text(text)
        with pytest.raises(UsageError, match=message):
            SysuMM01(root).read()


def test_regdb_keeps_file_order_and_numbers_training_labels(regdb):
    dataset = RegDB(regdb.parent, trial=2).read()
    assert dataset.train[0].path.startswith("Visible/12/")
    assert {(r.path.split("/")[1], r.identity) for r in dataset.train} == {(str(n + 5), n) for n in range(8)}
    assert [record.identity for record in dataset.gallery[::4]] == [3, 2, 1, 0]


def test_regdb_lists_saved_on_windows_read_the_same(regdb):
    clean = lists(RegDB(regdb).read())
    for path in (regdb / "idx").iterdir():
        text = path.read_text().replace("/", "\\").replace(" ", "\t").replace("\n", "  \r\n\r\n")
        path.write_bytes(("\ufeff" + text.rstrip()).encode())
    assert lists(RegDB(regdb).read()) == clean


def test_regdb_names_what_is_wrong_with_a_copy(regdb):
    listing = regdb / "idx" / "test_thermal_1.txt"
    trained = (regdb / "idx" / "train_thermal_1.txt").read_text()
    for text, message in (
        ("Thermal/gone.bmp 3", "line 1.*gone.bmp"),
        ("\nno label", "line 2"),
        (trained, "both training and test"),
    ):
        listing.write_text(text)
        with pytest.raises(UsageError, match=message):
            RegDB(regdb).read()
    shutil.rmtree(regdb / "idx")
    with pytest.raises(UsageError, match="no idx/ folder"):
        RegDB(regdb).read()


def test_batches_are_the_decoded_files(toy_root, device):
    records = SysuMM01(toy_root).read().training("visible")
    images = ImageSet.load(toy_root, records, Preprocessing((32, 16), "lanczos"), device)
    indices = torch.randint(len(records), (23,))
    expected = [Image.open(toy_root / records[index].path).resize((16, 32), Image.LANCZOS) for index in indices]
    assert_near(torch.cat(list(images.batches(indices, 2))), np.stack(expected).transpose(0, 3, 1, 2) / 255)


def test_large_sets_are_decoded_once_until_a_file_changes(tmp_path, monkeypatch):
    paths, decode, calls = [tmp_path / "a.png", tmp_path / "b.png"], decoding.decode, []
    monkeypatch.setattr(decoding, "CACHE_FROM_BYTES", 0)
    monkeypatch.setattr(decoding, "decode", lambda *args: calls.append(1) or decode(*args))
    for shade, path in enumerate(paths):
        Image.new("L", (8, 8), shade).save(path)
    for _ in range(2):
        assert decoding.decode_all(paths, SMALL)[:, 0, 0].tolist() == [[0] * 3, [1] * 3]
    assert len(calls) == 2
    Image.new("L", (8, 8), 9).save(paths[1])
    os.utime(paths[1], (1, 1))
    assert decoding.decode_all(paths, SMALL)[1, 0, 0, 0] == 9


def test_a_corrupt_image_is_named(toy_root, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((toy_root / "cam1/0001/0001.jpg").read_bytes()[:900])
    with pytest.raises(UsageError, match=r"cut\.jpg"):
        decoding.decode_all([tmp_path / "cut.jpg"], SMALL)


def test_a_narrow_16_bit_frame_uses_the_whole_range(tmp_path):
    Image.fromarray(np.arange(7000, 7512, dtype=np.uint16).reshape(32, 16)).save(tmp_path / "frame.png")
    assert_near(decoding.decode(tmp_path / "frame.png", SMALL)[..., 0].ravel(), np.linspace(0, 255, 512), 2)


def test_the_toy_set_is_frozen(toy_root):
    """Published toy figures depend on these pixels. The tolerance allows for JPEG libraries."""
    means = [np.asarray(Image.open(path)).mean() for path in sorted(toy_root.glob("cam*/0009/0001.jpg"))]
    assert_near(means, [94.11, 75.27, 72.81, 105.59, 83.88, 92.71], 0.3)


def test_toy_is_seeded_and_its_infrared_has_no_colour(toy_root, tmp_path):
    def digest(root):
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(root.glob("cam*/*/*")))).digest()

    write_toy(tmp_path / "same", "tiny")
    write_toy(tmp_path / "other", "tiny", seed=1)
    assert digest(tmp_path / "same") == digest(toy_root) != digest(tmp_path / "other")
    for record in Toy(toy_root, "tiny").read().test:
        colourfulness = np.ptp(np.asarray(Image.open(toy_root / record.path)), axis=2).max()
        assert colourfulness == 0 if record.modality == "infrared" else colourfulness > 40


def test_full_size_toy_has_the_counts_of_sysu():
    totals = Counter()
    for name, split in tree.SPLITS["full"].items():
        for position in range(split.people):
            for camera, count in tree._image_counts(split, position):
                totals[name == "test", camera in (3, 6)] += count
    assert totals == {(False, False): 22_258, (False, True): 11_909, (True, False): 6_775, (True, True): 3_803}


def test_toy_never_writes_among_other_files(toy_root, tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UsageError, match="not empty"):
        write_toy(tmp_path, "tiny")
    with pytest.raises(UsageError, match="scale=tiny seed=0"):
        write_toy(toy_root, "small")


@pytest.mark.parametrize("form", ["{},{}", "{};{};;", "{}\t{}", '"{}","{}"', '"{} {}"'])
def test_an_index_list_from_a_spreadsheet_reads_the_same(tmp_path, form):
    entries = [("人 1/a, b.bmp", 7), ("2.bmp", 0)]
    (tmp_path / "人 1").mkdir()
    for name, _ in entries:
        (tmp_path / name).touch()
    (tmp_path / "list.txt").write_text("\n,,\n".join(form.format(*entry) for entry in entries), encoding="utf-8")
    assert read_path_list(tmp_path / "list.txt", tmp_path) == entries


@pytest.mark.parametrize("word", ["visible", "thermal"])
def test_regdb_sees_a_person_in_both_halves_whatever_their_labels(regdb, word):
    training, test = (regdb / "idx" / f"{split}_{word}_1.txt" for split in ("train", "test"))
    *kept, moved = training.read_text().splitlines()
    training.write_text("\n".join(kept))
    test.write_text(test.read_text() + moved.split()[0] + " 0")
    with pytest.raises(UsageError, match="both training and test, such as person 8"):
        RegDB(regdb).read()


def test_an_incomplete_benchmark_names_what_it_lacks(toy_root, regdb, tmp_path, caplog):
    root = shutil.copytree(toy_root, tmp_path / "copy")
    for folder in (root / "cam5", *root.glob("cam[36]/0007")):
        shutil.rmtree(folder)
    SysuMM01(root).read()
    assert "no images from the cameras 5. It has no infrared images of the identities 7." in caplog.text
    RegDB(regdb).read()
    assert "identities 13, 14," in caplog.text and "and 380 more" in caplog.text


def test_the_fingerprint_is_that_of_stored_runs_whatever_a_record_gains(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"12345")
    record = Record("a.jpg", 3, 1, "visible", track="t7", time=2.5)
    expected = hashlib.sha256(b"('a.jpg', 3, 1, 'visible', 5)").hexdigest()[:16]
    assert Dataset(tmp_path, [record], [], []).fingerprint() == expected
