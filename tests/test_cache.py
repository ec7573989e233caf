import os
import random
import time

import numpy as np
import pytest
from PIL import Image

from reidkit import UsageError
from reidkit.data import Preprocessing, cache, decoding

SMALL = Preprocessing((32, 16))


@pytest.fixture
def paths(tmp_path, monkeypatch):
    """Twenty files, each of the shade that is its number."""
    monkeypatch.setenv("REIDKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(decoding, "CACHE_FROM_BYTES", 2 * 32 * 16 * 3)
    for shade in range(20):
        Image.new("L", (8, 8), shade).save(tmp_path / f"{shade}.bmp")
    return [tmp_path / f"{shade}.bmp" for shade in range(20)]


def shades(paths):
    pixels = decoding.decode_all(paths, SMALL)
    assert not np.ptp(pixels, axis=(1, 2, 3)).any()
    return pixels[:, 0, 0, 0].tolist()


def stored():
    return sorted(cache.folder().glob("*.u8"))


def test_it_is_private_and_memory_mapped(paths):
    cache.folder().mkdir(0o755, parents=True)
    assert isinstance(decoding.decode_all(paths, SMALL), np.memmap)
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in cache.folder().iterdir()} == {0o600}


def test_new_pixels_with_the_old_size_and_time_are_seen(paths):
    shades(paths)
    before = paths[3].stat()
    Image.new("L", (8, 8), 99).save(paths[3])
    os.utime(paths[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shades(paths)[3] == 99 and len(stored()) == 1


def test_an_added_image_is_decoded_alone_into_the_same_file(paths, monkeypatch):
    shades(paths[:5] + paths[6:])
    inode, decode, calls = stored()[0].stat().st_ino, decoding.decode, []
    monkeypatch.setattr(decoding, "decode", lambda path, *rest: calls.append(path) or decode(path, *rest))
    assert shades(paths) == list(range(20))
    assert calls == [paths[5]] and [path.stat().st_ino for path in stored()] == [inode]


def test_any_edit_of_the_list_gives_the_right_rows(paths):
    rng = random.Random(0)
    for _ in range(40):
        chosen = sorted(rng.choices(range(20), k=rng.randrange(10, 30)))
        chosen.insert(rng.randrange(10), rng.randrange(20))
        assert shades([paths[number] for number in chosen]) == chosen


def test_a_set_in_use_is_not_changed_under_its_reader(paths):
    held = decoding.decode_all(paths[1:], SMALL)
    assert shades(paths) == list(range(20)) and len(stored()) == 1
    cache.clear()
    assert held[:, 0, 0, 0].tolist() == list(range(1, 20))


@pytest.mark.parametrize("later", [slice(10, 20), slice(10, 11)])
def test_pictures_go_when_their_files_do(paths, later):
    shades(paths[:10])
    (first,) = stored()
    paths[0].unlink()
    shades(paths[later])
    assert not first.exists()


def test_an_unused_entry_goes(paths, monkeypatch):
    shades(paths)
    assert len(cache.prune()) == 1
    later = time.time() + 31 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    assert not cache.prune() and not stored()


def test_damage_and_failure_leave_nothing_that_is_served(paths):
    shades(paths)
    os.truncate(stored()[0], 100)
    assert shades(paths) == list(range(20))
    paths[4].write_bytes(b"broken")
    with pytest.raises(UsageError, match=r"4\.bmp"):
        shades(paths)
    assert not stored()


def test_the_command_lists_and_clears(paths, cli, tmp_path):
    assert "holds 0 decoded" in cli("cache").out
    shades(paths)
    assert f"{tmp_path} 20 32x16 bicubic" in " ".join(cli("cache").out.split())
    for name in ("a" * 32 + ".u8", "a" * 32 + ".lock", "mine.json"):  # The first two are as 0.2.1 left them.
        (cache.folder() / name).touch()
    (cache.folder() / f".{'b' * 32}.u8.{'c' * 32}.partial").mkdir()
    cli("cache", "--clear")
    assert {path.name for path in cache.folder().iterdir()} - {".lock"} == {"mine.json"}
