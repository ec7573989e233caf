import io
import json
import os
import shutil
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from reidkit import UsageError
from reidkit.inference import Model
from reidkit.search import ExactSearch, Filter, Index, backends, codes, gallery, store
from reidkit.search.backends import ScreenedSearch
from support import REPOSITORY, assert_near, blobs


@pytest.fixture
def index(model, registry, tmp_path):
    return Index(tmp_path / "index", model, registry=registry, precision="fp32")


@pytest.fixture
def few_codes(monkeypatch):
    for module in (backends, codes):
        monkeypatch.setattr(module, "TRAINING_ROWS", 700)


@pytest.fixture
def old_index(tmp_path):
    """The stored index, in which the first format's code has since replaced the image `7` and renamed it."""
    shutil.unpack_archive(REPOSITORY / "tests/stored/index-format-1.zip", tmp_path / "old")
    folder = tmp_path / "old/index"
    with (folder / "vectors.f32").open("ab") as file:
        file.write(blobs(1, 1, 24).numpy().tobytes())
    with closing(sqlite3.connect(folder / "index.sqlite")) as database, database:
        database.execute("UPDATE images SET row = 4001, path = 'replacement' WHERE row = 7")
        database.execute("UPDATE about SET rows = 4002")
    return folder, torch.from_numpy(np.fromfile(folder / "vectors.f32", "<f4").reshape(-1, 24))


def names(rows):
    return [f"/site/person-{row:05}.jpg" for row in rows]


def paths(matches):
    return [match["path"] for match in matches]


def contents(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


def stored_codes(folder):
    """Each row's code, and all that lies in the unused ends of the blocks."""
    faiss = pytest.importorskip("faiss")
    index, found, unused = faiss.read_index(str(folder / "codes.faiss")), {}, []
    packer = index.get_CodePacker()
    for cell in range(index.nlist):
        size = index.invlists.list_size(cell)
        rows = faiss.rev_swig_ptr(index.invlists.get_ids(cell), size).tolist() if size else []
        for place in range(size + -size % packer.nvec):
            code = np.zeros(packer.code_size, np.uint8)
            packer.unpack_1_c(index.invlists.get_codes(cell), place, faiss.swig_ptr(code))
            found.update({rows[place]: code.tobytes()}) if place < size else unused.extend(code)
    return found, unused


def killed_copies(folder, work, monkeypatch):
    """What a kill would leave: the files as they are before each SQL statement, sync, truncation and renaming."""
    copies, numbers, seen, connect = [], count(), set(), sqlite3.connect

    def copy(*_):
        if (state := contents(folder)) not in seen:
            seen.add(state)
            copies.append(shutil.copytree(folder, folder.with_name(f"killed{next(numbers)}")))

    def traced(*arguments, **keywords):
        database, last = connect(*arguments, **keywords), [""]
        database.execute("PRAGMA cache_size = 10")  # So that uncommitted pages reach the file.

        def before(statement):
            if statement[:20] != last[0]:
                last[0] = statement[:20]
                copy()

        database.set_trace_callback(before)
        return database

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", traced)
        for name in ("fsync", "truncate", "replace"):
            patch.setattr(os, name, lambda *given, real=getattr(os, name): (copy(), real(*given))[1])
        work()
    return copies


@pytest.mark.parametrize("width", [24, 64, 130])
def test_screening_in_int8_is_exact(width):
    points = F.normalize(blobs(3003, 5, width, noise=0.1) + torch.eye(width)[0])
    vectors, queries, allowed = points[3:].numpy().copy(), points[:3], np.arange(3000) % 3 > 0
    screen = ScreenedSearch(vectors[:2000])
    vectors[5] = queries[0]
    screen.update(vectors, np.r_[5, 2000:3000])
    for mask in (None, allowed):
        (scores, rows), (wanted, _) = screen(queries, 20, mask), ExactSearch(vectors)(queries, 20, mask)
        assert_near(scores, wanted, 1e-6)
        assert rows[0, 0] == 5 and (mask is None or mask[rows].all())


@pytest.mark.parametrize("backend", ["exact", "screened", "faiss"])
def test_filters_and_tracks_agree_with_a_loop(index, few_codes, monkeypatch, backend):
    monkeypatch.setattr(gallery, "SCREENED_FROM", 0 if backend == "screened" else 2**30)
    monkeypatch.setattr(gallery, "TRACK_LENGTH", 1)
    vectors, rows = blobs(1500, 30, 24), range(1500)
    sides = ["infrared" if row % 3 == 0 else "visible" for row in rows]
    cameras, tracks = [f"Gate {row % 4}" for row in rows], [row // 100 if row % 5 else None for row in rows]
    index.use("faiss" if backend == "faiss" else "exact")
    index.add_vectors(vectors, names(rows), modality=sides, camera=cameras, track=tracks, time=rows)
    index.search_vectors(vectors[:1])
    assert index.remove(where=Filter(after=1400)) == 100
    for options, passes in [
        ({}, lambda row: row % 3),
        ({"within": "ir"}, lambda row: row % 3 == 0),
        ({"within": "any", "each_image": True}, lambda row: True),
        (
            {"where": Filter(camera=["gate 1", "GATE 2"], after=200)},
            lambda row: row % 3 and row % 4 in (1, 2) and row >= 200,
        ),
        ({"where": Filter(track="003", before=310)}, lambda row: row % 3 and row % 5 and 300 <= row < 310),
        ({"where": Filter(after=6, before=7)}, lambda row: row == 6),
        ({"where": Filter(camera="nowhere")}, lambda row: False),
    ]:
        for query in vectors[:3]:
            best = {}
            for row in filter(passes, (vectors[:1400] @ query).argsort(descending=True).tolist()):
                alone = tracks[row] is None or "each_image" in options
                best.setdefault(row if alone else (sides[row], cameras[row], tracks[row]), row)
            (found,) = index.search_vectors(query[None], modality="infrared", **options)
            assert paths(found) == names(list(best.values())[:10])


def test_a_track_is_a_query_from_a_manifest_or_from_the_index(cli, model, crops):
    images = sorted(crops.glob("*/cam[13]/*.jpg"))
    rows = [
        f"{path},{path.parts[-3]},{path.parts[-2]},{path.name[:4]},2024-02-01 10:00:{row:02}"
        for row, path in enumerate(images)
    ]
    (manifest := crops / "manifest.csv").write_text("\n".join(["path,modality,camera,track,time", *rows]))
    cli("index", model, manifest, "--output", "index")

    def search(*words):
        return json.loads(cli("search", "index", *words, "--json", "--top", 30).out)

    first, track = search(manifest, "--modality", "infrared")[0], [each for each in images if "0001_cam3" in each.name]
    assert len(first["matches"]) == len({match["track"] for match in first["matches"]}) > 5
    assert {(match["camera"], match["time"][:16]) for match in first["matches"]} == {("cam1", "2024-02-01T10:00")}
    embed = Index("index").model.embed
    mean = F.normalize(embed(track, modality="infrared").mean(0), dim=0)
    assert_near(first["matches"][0]["score"], embed(first["matches"][0]["path"], modality="visible")[0] @ mean, 1e-3)
    for words in (["--track", 1, "--track-camera", "cam3"], [*track, "--modality", "ir", "--as-track"]):
        assert_near(*([match["score"] for match in each["matches"]] for each in (first, *search(*words))), 1e-3)
    for words, message in [
        (["--track", 1], "Several cameras"),
        (["--track", 99], "no track"),
        ([manifest, "--after", 5], "cannot be compared"),
        ([images[0]], "--modality"),
        ([], "Say what to search for"),
    ]:
        assert message in cli("search", "index", *words, status=2).err
    assert "Say what to remove" in cli("remove", "index", status=2).err
    assert f"Erased {len(track)} " in cli("remove", "index", "--camera", "cam3", "--track", 1).out
    assert all(path.exists() for path in images)


def test_images_in_memory_are_added_and_found(index):
    frame, boxes = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8), [[0, 0, 20, 40], [30, 9, 50, 55]]
    assert index.add(frame, boxes=boxes, modality="rgb", camera="Door", track=np.array([4, 5]), time=1.5) == 2
    (answer,) = index.search(Image.fromarray(frame).crop(boxes[1]), modality="visible", top=1)
    assert answer["matches"] == [
        {"path": answer["query"], "score": pytest.approx(1, abs=1e-5), "modality": "visible"}
        | {"camera": "door", "track": "5", "time": 1.5}
    ]
    with pytest.raises(UsageError, match="cannot be compared"):
        index.add(frame, modality="visible", time="2024-02-01")
    assert index.remove(answer["query"]) == len(index) == 1


@pytest.mark.parametrize("backend", ["exact", "faiss"])
def test_removing_and_replacing_leave_no_trace(index, few_codes, tmp_path, backend):
    vectors, order, folder = blobs(3300, 99, 24), torch.randperm(3000).tolist(), tmp_path / "index"
    index.use(backend)
    index.add_vectors(vectors[:3000], names(range(3000)), modality="visible", name=[f"who{n}." for n in range(3000)])
    for start in range(0, 900, 300):
        assert index.remove(names(order[start : start + 300])) == 300
    before = stored_codes(folder)[0] if backend == "faiss" else None
    index.add_vectors(vectors[3000:], names(order[900:1200]), modality="visible")
    held = contents(folder)
    assert not any(vectors[row].numpy().tobytes() in held or f"who{row}.".encode() in held for row in order[:1200])
    assert not any(name.encode() in held for name in names(order[:900]))
    assert all(vectors[row].numpy().tobytes() in held and names([row])[0].encode() in held for row in order[-9:])
    assert (folder / "vectors.f32").stat().st_size == 3000 * 24 * 4
    if before:
        after, unused = stored_codes(folder)
        assert set(before) == set(order[900:]) and len(after) == 2100 and not any(unused)
        assert not set(after) & set(order[900:1200]) and all(after[row] == before[row] for row in order[1200:])
    assert [paths(each)[0] for each in index.search_vectors(vectors[3000:])] == names(order[900:1200])
    assert index.remove("/site") == 2100 and b"person" not in contents(folder)


def test_codes_are_fitted_again_when_the_gallery_outgrows_them(index, few_codes, tmp_path):
    index.use("faiss")
    fitted = []
    for start, stop in ((0, 800), (800, 1200), (1200, 1700)):
        index.add_vectors(blobs(stop - start, 9, 24), names(range(start, stop)), modality="visible")
        fitted.append(stored_codes(tmp_path / "index")[0])
    assert [all(each[row] == code for row, code in fitted[0].items()) for each in fitted] == [True, True, False]


@pytest.mark.parametrize("change", ["remove", "replace"])
def test_a_kill_at_any_moment_of_a_change_loses_nothing(index, few_codes, tmp_path, monkeypatch, change):
    vectors, gone = blobs(840, 99, 24), names(range(40))
    index.use("faiss")
    index.add_vectors(vectors[:800], names(range(800)), modality="visible")
    index.remove(names(range(790, 800)))
    work = {
        "remove": lambda: index.remove(gone),
        "replace": lambda: index.add_vectors(vectors[800:], gone, modality="visible"),
    }
    outcomes = set()
    for copy in killed_copies(tmp_path / "index", work[change], monkeypatch):
        found = [each[0] for each in Index(copy).search_vectors(vectors[:790:5], top=1)]
        assert paths(found[8:]) == names(range(40, 790, 5))
        (kept,) = {match["score"] > 0.9999 for match in found[:8]}
        outcomes.add(kept)
        if not kept:
            assert vectors[0].numpy().tobytes() not in contents(copy) and 0 not in stored_codes(copy)[0]
            assert change == "replace" or gone[0].encode() not in contents(copy)
        elif change == "replace":
            assert vectors[800].numpy().tobytes() not in contents(copy)
    assert outcomes == {True, False}


def test_a_kill_at_any_moment_of_the_migration_loses_nothing(old_index, monkeypatch):
    folder, vectors = old_index
    with closing(sqlite3.connect(folder / "index.sqlite")) as database:
        wanted = dict(database.execute("SELECT row, path FROM images WHERE row % 200 = 1"))
    copies = killed_copies(folder, lambda: Index(folder), monkeypatch)
    assert len(copies) > 8
    for copy in (*copies, folder):
        index = Index(copy)
        assert len(index) == 4001 and vectors[7].numpy().tobytes() not in contents(copy)
        assert [paths(each)[0] for each in index.search_vectors(vectors[list(wanted)])] == list(wanted.values())
    assert set(stored_codes(folder)[0]) == set(range(4002)) - {7}
    assert index.remove("replacement") == 1 and b"replacement" not in contents(folder)


def test_a_read_only_old_index_is_searched_as_it_is(old_index, monkeypatch):
    folder, vectors = old_index
    monkeypatch.setattr(store.os, "access", lambda *_: False)  # Permissions do not bind root.
    before, index = contents(folder), Index(folder)
    replaced, replacement = index.search_vectors(vectors[[7, 4001]], top=1)
    assert replaced[0]["score"] < 0.999 and paths(replacement) == ["replacement"]
    with pytest.raises(UsageError, match="read-only"):
        index.remove("known")
    assert contents(folder) == before


def test_moved_deleted_and_changed_files(cli, index, crops, tmp_path, monkeypatch):
    index.add(crops / "visible/cam1", modality="visible", camera="door")
    moved = (crops / "visible/cam1").rename(tmp_path / "moved")
    assert "not mounted" in cli("remove", "index", "--missing", status=2).err
    with monkeypatch.context() as patch:
        patch.setattr(Model, "embed", None)
        assert index.add(moved, modality="visible") == len(index) == 20
    assert b"visible/cam1" not in contents(tmp_path / "index")
    deleted, changed, query, *_ = sorted(moved.iterdir())
    deleted.unlink()
    shutil.copy(query, changed)
    words = [query, "--modality", "visible", "--top", 20, "--camera", "door", "--json", "--page", "found.html"]
    (answer,) = json.loads(cli("search", "index", *words).out)
    marked = {match["path"]: match["file"] for match in answer["matches"] if "file" in match}
    assert marked == {str(deleted): "missing", str(changed): "changed"}
    assert (tmp_path / "found.html").read_text().count("<img") == 1 + 18
    assert "Erased 1 " in cli("remove", "index", "--missing").out
    assert index.remove(query.rename(tmp_path / "elsewhere.jpg")) == 1


def test_threads_and_other_readers_see_whole_revisions(index, tmp_path):
    vectors = blobs(200, 200, 24)
    index.add_vectors(vectors[:20], names(range(20)), modality="visible")

    def write(first):
        for start in range(first, 200, 20):
            index.add_vectors(vectors[start : start + 10], names(range(start, start + 10)), modality="visible")
            index.remove(names(range(start, start + 9)))

    def read(reader):
        for _ in range(40):
            (found,) = reader.search_vectors(vectors[:1], top=99)
            assert_near(
                [each["score"] for each in found], vectors[[int(each[-9:-4]) for each in paths(found)]] @ vectors[0]
            )

    with ThreadPoolExecutor(4) as pool:
        for job in [*map(pool.submit, (write, write, read, read), (20, 30, index, Index(tmp_path / "index")))]:
            job.result()
    assert len(index) == 38


def test_the_working_folder_a_link_and_two_first_writers(cli, model, registry, crops, tmp_path, monkeypatch):
    for name in ("here", "target", "shared"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "target")
    monkeypatch.chdir(tmp_path / "here")
    words = ["index", model, crops / "visible/cam1", "--modality", "visible", "--output"]
    for output in (".", "../link"):
        assert "holds 20" in cli(*words, output).out
    assert (tmp_path / "link").is_symlink() and len(Index(tmp_path / "target")) == len(Index(".")) == 20
    with store.Store(tmp_path / "shared").writing():
        assert "Another process" in cli(*words, "../shared", status=2).err
    Index("../shared", model, registry=registry)
    (tmp_path / "shared/model.safetensors").unlink()  # As a kill of the first writer would leave it.
    assert "holds 20" in cli(*words, "../shared").out


def test_each_line_of_input_gets_one_line_of_json(cli, index, crops, monkeypatch):
    index.add(crops / "visible/cam1", modality="visible", camera="door")
    image = str(next(crops.glob("infrared/cam3/*")))
    requests = [{"id": 7, "images": [image, image], "top": 1}, {"images": image, "camera": "gate"}, {"id": 8, "tpo": 1}]
    lines = [image, *map(json.dumps, requests), "", "{", "nowhere.jpg", image]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xff\n" + "\r\n".join(lines).encode())))
    printed = cli("search", "index", "--stdin", "--modality", "infrared", "--top", 3).out
    replies = list(map(json.loads, printed.splitlines()))
    found = [len(each["matches"]) if "error" not in each else None for each in replies]
    assert found == [None, 3, 1, 0, None, None, None, None, 3]
    assert replies[2]["id"] == 7 and replies[4]["id"] == 8 and "tpo" in replies[4]["error"]
