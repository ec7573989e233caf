"""Cropping a video, beside decoding it and nothing else."""

import time
from collections.abc import Callable
from functools import partial
from tempfile import mkdtemp
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.harness import Bench, Case
from reidkit.data.cropping import crop

PEOPLE = 5


def shape(bench: Bench) -> tuple[int, int, int]:
    """Frames, height and width."""
    return bench.pick((500, 480, 640), (1500, 720, 1280), (1500, 1080, 1920))


def record(bench: Bench) -> None:
    """Textured boxes that cross a textured scene under sensor noise, at 25 frames a second and a camera's bit rate."""
    import av

    count, height, width = shape(bench)
    random, tall, wide = np.random.default_rng(0), height // 4, height // 10

    def texture(rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(random.integers(40, 200, (rows // 12, columns // 12, 3), dtype=np.uint8))
        return np.asarray(coarse.resize((columns, rows)))

    scene, people = texture(height, width), [texture(tall, 4 * wide) for _ in range(PEOPLE)]
    noise = random.integers(0, 8, (7, height, width, 1), dtype=np.uint8)
    with av.open(bench.scratch / "clip.mp4", "w") as container, (bench.scratch / "boxes.txt").open("w") as boxes:
        stream: Any = container.add_stream("libx264", rate=25, options={"preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.bit_rate = width, height, 4 * width * height
        for number in range(count):
            frame = scene + noise[number % len(noise)]
            for track, person in enumerate(people):
                left, top = (track * width // PEOPLE + 2 * number) % (width - wide), track * height // 8
                frame[top : top + tall, left : left + wide] = person[:, number % (3 * wide) :][:, :wide]
                boxes.write(f"{number + 1},{track + 1},{left + 1},{top + 1},{wide},{tall},1,-1,-1,-1\n")
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def timed(bench: Bench, work: Callable[[], Any]) -> tuple[float, str]:
    used = []

    def counted() -> None:
        began = time.process_time()
        work()
        used.append(time.process_time() - began)

    seconds = bench.time(counted)
    return seconds, f"{shape(bench)[0] / seconds:,.0f} frames/s, {min(used):.3g} s of processor time"


def cropping(bench: Bench) -> tuple[float, str]:
    files = bench.scratch / "clip.mp4", bench.scratch / "boxes.txt"
    return timed(bench, lambda: crop(*files, camera="gate", output=mkdtemp(dir=bench.scratch)))


def decoding(as_rgb: bool, bench: Bench) -> tuple[float, str]:
    import av
    from av.video.reformatter import VideoReformatter

    def decode() -> None:
        with av.open(bench.scratch / "clip.mp4") as container:
            container.streams.video[0].codec_context.thread_type, reformatter = "AUTO", VideoReformatter()
            for frame in container.decode(video=0):
                if as_rgb:
                    reformatter.reformat(frame, format="rgb24")

    return timed(bench, decode)


CASES = [
    Case(
        "crop",
        lambda bench: "{0} frames of H.264 at {2}x{1}, {3} people".format(*shape(bench), PEOPLE),
        {"reidkit": cropping, "decoding alone": partial(decoding, False), "decoding to RGB": partial(decoding, True)},
        record,
    )
]
