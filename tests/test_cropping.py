"""Frames show their own number, so a crop proves which frame and which pixels it came from."""

import csv
import json
import multiprocessing
import os
import signal
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidkit.data.cropping import crop, cutting, frames
from reidkit.data.folder import Folder
from reidkit.data.formats import read_image
from reidkit.errors import UsageError
from videos import write_video

pytest.importorskip("av")
HEIGHT, WIDTH = 96, 128
BOX = (16, 8, 48, 72)


def scene(number, grey=False):
    coarse = np.random.default_rng(number).integers(70, 180, (12, 16, 1 if grey else 3), dtype=np.uint8)
    return np.broadcast_to(coarse, (12, 16, 3)).repeat(8, axis=0).repeat(8, axis=1)


def mot(path, numbers, tracks=(1,)):
    path.write_text("".join(f"{number},{track},17,9,32,64,1,-1,-1,-1\n" for number in numbers for track in tracks))
    return path


def rows(root):
    with (root / "manifest.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_shows(root, row, picture, box=BOX):
    found, wanted = np.asarray(read_image(root / row["path"]), float), picture[box[1] : box[3], box[0] : box[2]]
    # A shift by one pixel gives over 3.
    assert found.shape == wanted.shape and np.abs(found - wanted).mean() < 2


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.*") if path.name[0] != "."}


@pytest.fixture
def clip(tmp_path):
    """Two seconds of a monochrome camera, with one track."""
    video = write_video(tmp_path / "clip.mp4", [scene(number, grey=True) for number in range(1, 21)])
    return video, mot(tmp_path / "clip.txt", range(1, 21))


@pytest.mark.parametrize("form", ["mot", "coco", "results", "yolo"])
@pytest.mark.parametrize("kind", ["video", "folder"])
def test_each_format_gives_the_same_pixels_and_leaves_out_what_it_says_to(tmp_path, clip, form, kind):
    source, boxes, stem = clip[0], tmp_path / "boxes.json", "clip_"
    if kind == "folder":
        (source := tmp_path / "frames").mkdir()
        for number in range(1, 12):
            Image.fromarray(scene(number, grey=True)).save(source / f"{stem}{number}.png")
    box, dropped = {"image_id": 10, "bbox": [16, 8, 32, 64], "category_id": 1, "track_id": 7}, {"of another class": 1}
    annotations = [box, box | {"category_id": 3}, box | {"iscrowd": 1}]
    if form == "mot":
        (boxes := tmp_path / "gt.txt").write_text("10,7,17,9,32,64,1,1,1\n10,8,1,1,40,40,1,3,1\n10,9,1,1,40,40,0,1,1\n")
    elif form == "coco":
        images = [{"id": 500, "file_name": f"some/{stem}10.png", "width": WIDTH, "height": HEIGHT}]
        annotations = [each | {"image_id": 500, "category_id": 4 - each["category_id"]} for each in annotations]
        categories = [{"id": 1, "name": "car"}, {"id": 3, "name": "Person"}]
        boxes.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    elif form == "results":
        boxes.write_text(json.dumps(annotations))
    else:
        (boxes := tmp_path / "labels").mkdir()
        (boxes / f"{stem}10.txt").write_text(f"0 0.25 {40 / 96} 0.25 {64 / 96} 7\n2 0.5 0.5 0.5 0.5 8\n")
    summary = crop(source, boxes, camera="gate", output=tmp_path / "out", fps=10 if kind == "folder" else None)
    (row,) = rows(tmp_path / "out")
    assert_shows(tmp_path / "out", row, scene(10, grey=True))
    assert (row["modality"], row["time"], row["track"]) == ("infrared", "0.900", f"{summary.folder.name}-7")
    assert summary.dropped == dropped | ({} if form == "yolo" else {"marked as ignored": 1})


@pytest.mark.parametrize(("ends", "tracked"), [(("", ""), 0), ((0.9, 1), 0), ((3, 4), 2), (("0.9 3", "0.8"), 1)])
def test_a_yolo_confidence_is_not_a_track(tmp_path, clip, ends, tracked):
    (tmp_path / "clip_1.txt").write_text("0 .3 .5 .3 .5 {}\n0 .7 .5 .3 .5 {}\n".format(*ends))
    (tmp_path / "other_2.txt").write_text("0 .3 .5 .3 .5\n")
    assert crop(clip[0], tmp_path, camera="gate", output=tmp_path / "out").added == {"infrared": 2}
    assert sum(bool(row["track"]) for row in rows(tmp_path / "out")) == tracked


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_rotated_video_of_varying_rate_is_upright_and_keeps_its_times(tmp_path, degrees):
    stored, times = [np.rot90(scene(number, grey=True), -degrees // 90) for number in range(4)], [0, 0.1, 0.9, 3.25]
    video = write_video(tmp_path / "phone.mp4", stored, [Fraction(str(each)) + 5 for each in times], degrees)
    boxes, start = mot(tmp_path / "boxes.txt", range(4)), "2024-02-01 13:45:10+01:00"
    crop(video, boxes, camera="gate", output=tmp_path, interval=0, first_frame=0, start=start)
    assert [row["time"] for row in rows(tmp_path)] == [f"2024-02-01T12:45:{10 + each:.3f}+00:00" for each in times]
    for number, row in enumerate(rows(tmp_path)):
        assert_shows(tmp_path, row, scene(number, grey=True))


@pytest.mark.parametrize("track", [1, -1])
def test_thinning_and_unusable_boxes_account_for_every_box(tmp_path, track):
    video = write_video(tmp_path / "clip.mkv", [scene(min(number, 11)) for number in range(1, 31)])
    boxes = mot(tmp_path / "boxes.txt", range(1, 32), [track])
    boxes.write_text(boxes.read_text() + "3,2,200,9,32,64\n3,3,17,9,0,64\n3,4,17,9,8,64\n3,5,17,80,32,64\n")
    summary = crop(video, boxes, camera="gate", output=tmp_path)
    assert [row["time"] for row in rows(tmp_path)] == ["0.000", "0.500", "1.000"]
    dropped = {"thinned out": 27, "empty or outside the frame": 2, "too small": 2, "after the last frame": 1}
    assert summary.dropped == dropped


def test_a_camera_that_switches_at_night_and_one_in_false_colour(tmp_path, caplog):
    dusk = write_video(tmp_path / "dusk.mp4", [scene(number, grey=number > 12) for number in range(1, 21)])
    boxes = mot(tmp_path / "boxes.txt", range(1, 21))
    crop(dusk, boxes, camera="gate", output=tmp_path)
    assert [row["modality"] for row in rows(tmp_path)] == ["visible"] * 3 + ["infrared"]
    heat = [scene(number, grey=True) * (1.4, 0.5, -1) + (0, 0, 180) for number in range(20)]
    painted = write_video(tmp_path / "painted.mp4", np.uint8(heat))
    with pytest.raises(UsageError, match="false-colour"):
        crop(painted, boxes, camera="yard", output=tmp_path)
    assert crop(painted, boxes, camera="yard", output=tmp_path, modality="thermal").added == {"infrared": 4}
    caplog.clear()
    Folder(tmp_path).read()
    assert "infrared images, such as" in caplog.text


def test_two_videos_of_one_camera_share_no_track_and_no_time(tmp_path, clip):
    (tmp_path / "next").mkdir()
    other = write_video(tmp_path / "next/clip.mp4", [scene(number, grey=True) for number in range(50, 70)])
    for video in (clip[0], other):
        crop(video, clip[1], camera="gate", output=tmp_path / "a")
    records = Folder(tmp_path / "a").read().train
    assert len({(each.track, each.time > 60) for each in records}) == len({each.track for each in records}) == 2
    assert len({each.time for each in records}) == 8

    crop(*clip, camera="gate", output=tmp_path / "b", start="2024-02-01 10:00:00")
    for start, message in (("2024-02-01 10:00:01", "overlaps"), (None, "--start"), ("12", "cannot be compared")):
        with pytest.raises(UsageError, match=message):
            crop(other, clip[1], camera="Gate", output=tmp_path / "b", start=start)
    crop(other, clip[1], camera="gate", output=tmp_path / "b", start="2024-02-01 10:00:02")
    assert len(rows(tmp_path / "b")) == 8


def test_the_owners_manifest_keeps_its_bytes_and_deleted_rows_stay_deleted(cli, tmp_path, clip):
    Image.fromarray(scene(0)).save(tmp_path / "é.png")
    manifest, before = tmp_path / "manifest.csv", '\ufeffSite 4\r\nNote;Modality;Path{}\r\n"a;\nb";rgb;é.png'
    manifest.write_bytes(before.format("").encode())
    words = ["--boxes", clip[1], "--camera", "gate; north", "--output", tmp_path]
    assert "Added 4 infrared crops" in cli("crop", clip[0], *words).out
    assert manifest.read_bytes().startswith(before.format(";camera;track;time").encode() + b"\r\n;infrared;gate_north/")
    assert len(Folder(tmp_path).read().train) == 5
    manifest.write_bytes(edited := b"".join(manifest.read_bytes().splitlines(keepends=True)[:-1]))
    assert "already has" in cli("crop", clip[0].rename(tmp_path / "renamed.mp4"), *words).out
    assert "other settings: interval" in cli("crop", "renamed.mp4", *words, "--interval", 1, status=2).err
    assert manifest.read_bytes() == edited


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("0,1,17,9,32,64", {}, "--first-frame 0"),
        ("99,1,17,9,32,64", {}, "has 20 frames"),
        ("1,1,17,9,nan,64", {}, "line 1: expected finite"),
        ("0 .5 .5 .2 .4", {}, "name the folder"),
        ("1,1,17,9,32,64\n1,1,27,9,32,64", {}, "two boxes"),
        ("1,1,17,9,32,64,1,3,1", {}, "--class"),
        ("1,1,900,9,32,64", {}, "1 empty or outside"),
        ("1,1,17,9,32,64", {"camera": "=1+1"}, "cannot name a camera"),
        ("1,1,17,9,32,64", {"source": __file__}, "Cannot decode|no video"),
    ],
)
def test_bad_input_is_named_and_adds_nothing(tmp_path, clip, text, options, message):
    clip[1].write_text(text)
    with pytest.raises(UsageError, match=message):
        crop(**{"source": clip[0], "boxes": clip[1], "camera": "gate", "output": tmp_path} | options)
    assert not (tmp_path / "manifest.csv").exists()


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "h264"])
def test_a_stopped_run_goes_on_from_its_frame(tmp_path, monkeypatch, suffix):
    video = write_video(tmp_path / f"clip.{suffix}", [scene(number // 3) for number in range(40)])
    boxes, cut, seen = mot(tmp_path / "boxes.txt", range(1, 41)), cutting.Cutter._cut, []
    whole = crop(video, boxes, camera="gate", output=tmp_path / "whole", interval=0.2)

    def stopping(self, frame):
        seen.append(frame.position.number)
        if len(seen) == 24:
            raise KeyboardInterrupt
        cut(self, frame)

    monkeypatch.setattr(cutting, "SAVE_SECONDS", 0)
    monkeypatch.setattr(cutting.Cutter, "_cut", stopping)
    with pytest.raises(KeyboardInterrupt):
        crop(video, boxes, camera="gate", output=tmp_path / "out", interval=0.2)
    with next(tmp_path.glob("out/*/*/.journal")).open("a") as journal:
        journal.write("[[24, 2.")
    if suffix in ("mp4", "mkv"):
        monkeypatch.delattr(frames, "islice")  # These seek, and do not count from the start.
    assert crop(video, boxes, camera="gate", output=tmp_path / "out", interval=0.2).dropped == whole.dropped
    assert seen[24:] == list(range(24, 41)) and contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_kill_at_any_file_operation_loses_nothing(tmp_path, clip, monkeypatch):
    monkeypatch.setattr(cutting, "SAVE_SECONDS", 0)
    boxes, mine = mot(clip[1], [1, 6]), "path,modality,note\nmine.png,visible,kept\n"

    def prepared(name):
        (root := tmp_path / name).mkdir()
        (root / "manifest.csv").write_text(mine)
        return root

    def doomed(root, left):
        def count(event, arguments):
            nonlocal left
            if (
                event in ("open", "os.rename", "os.remove")
                and str(root) in str(arguments[0])
                and not (left := left - 1)
            ):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        crop(clip[0], boxes, camera="gate", output=root)

    crop(clip[0], boxes, camera="gate", output=(whole := prepared("whole")))
    for moment in range(1, 100):
        process = multiprocessing.get_context("fork").Process(
            target=doomed, args=(root := prepared(f"{moment}"), moment)
        )
        process.start()
        process.join()
        assert Path(root, "manifest.csv").read_text() in (mine, (whole / "manifest.csv").read_text())
        crop(clip[0], boxes, camera="gate", output=root)
        assert contents(root) == contents(whole)
        if process.exitcode != -signal.SIGKILL:
            break
    assert moment > 15 and process.exitcode == 0


def test_a_sixteen_bit_thermal_video_is_stretched_as_its_frames_would_be(tmp_path):
    av, heat = pytest.importorskip("av"), 7000 + scene(1, grey=True)[..., 0].astype(np.uint16)
    with av.open(tmp_path / "heat.mkv", "w") as container:
        codec = (stream := container.add_stream("ffv1", rate=10)).codec_context
        codec.height, codec.width, codec.pix_fmt = HEIGHT, WIDTH, "gray16le"
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(heat, format="gray16le")), *stream.encode()])
    crop(tmp_path / "heat.mkv", mot(tmp_path / "boxes.txt", [1]), camera="gate", output=tmp_path)
    assert_shows(tmp_path, rows(tmp_path)[0], np.asarray(read_image(Image.fromarray(heat))))
