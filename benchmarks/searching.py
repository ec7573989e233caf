"""Searching a stored index, one query at a time."""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.commands import command, save_model
from benchmarks.harness import Bench, Case
from reidkit.data import Preprocessing, find_images
from reidkit.data.toy import Toy
from reidkit.inference import Model
from reidkit.models import Architecture, Encoder, resnet18
from reidkit.search import Filter, Index

WIDTH, IMAGES_EACH, QUERIES, BLOCK = 2048, 50, 200, 50_000
GALLERIES = {"small": (10_000, 4.65), "sysu": (100_000, 4.1), "large": (1_000_000, 3.75)}
"""Rows, and the noise on each coordinate of a centre's unit-variance ones, at which exact Rank-1 is near 70%."""


def draw(bench: Bench) -> Iterator[tuple[Tensor, Tensor]]:
    """Rows and their people: the queries, then the gallery in blocks. The noise is alike in every direction."""
    (count, noise), generator = GALLERIES[bench.size], torch.Generator().manual_seed(0)
    centres = torch.randn(count // IMAGES_EACH, WIDTH, generator=generator)
    for size in (QUERIES, *[min(count, BLOCK)] * max(1, count // BLOCK)):
        owners = torch.randint(len(centres), (size,), generator=generator)
        yield F.normalize(torch.randn(size, WIDTH, generator=generator).mul_(noise).add_(centres[owners])), owners


def build(bench: Bench) -> None:
    index, blocks = Index(bench.scratch / "index", save_model(bench, "resnet50"), device="cpu"), draw(bench)
    queries, _ = next(blocks)
    for number, (rows, owners) in enumerate(blocks):
        names = [f"{owner}/{number}-{row}" for row, owner in enumerate(owners.tolist())]
        index.add_vectors(rows, names, modality="visible")
    found = index.search_vectors(queries)
    np.save(bench.scratch / "exact.npy", [[match["path"] for match in matches] for matches in found])


def encode(bench: Bench) -> float:
    return bench.once(lambda: Index(bench.scratch / "index", device=bench.device_name).use("faiss"))


def one_query(backend: str, bench: Bench) -> tuple[float, str]:
    index, (queries, owners) = Index(bench.scratch / "index", device=bench.device_name), next(draw(bench))
    index.use(backend)
    index.search_vectors(queries[:1])
    singles = queries[: QUERIES if backend == "faiss" else 20].split(1)
    times = [bench.once(partial(index.search_vectors, query)) for query in singles]
    found: list = []
    together = bench.once(lambda: found.extend(index.search_vectors(queries))) / QUERIES
    paths, exact = np.array([[match["path"] for match in each] for each in found]), np.load(bench.scratch / "exact.npy")
    recall = (paths[:, :, None] == exact[:, None]).any(axis=2).mean()
    rank1 = np.mean([path.startswith(f"{owner}/") for path, owner in zip(paths[:, 0], owners.tolist(), strict=True)])
    scanned = (bench.scratch / "index" / ("codes.faiss" if backend == "faiss" else "vectors.f32")).stat().st_size
    timing = f"slowest {1000 * max(times):.1f} ms, {1000 * together:.1f} ms each in a batch"
    return statistics.median(
        times
    ), f"recall@10 {recall:.3f}, Rank-1 {rank1:.3f}, scans {scanned / 1e9:.2f} GB, {timing}"


def plain_numpy(bench: Bench) -> float:
    vectors, query = (
        np.memmap(bench.scratch / "index/vectors.f32", "<f4", "r").reshape(-1, WIDTH),
        next(draw(bench))[0][0],
    )
    return bench.time(lambda: np.argpartition(vectors @ query.numpy(), -10)[-10:])


def from_the_command_line(bench: Bench) -> tuple[float, str]:
    query = find_images(Toy(scale="tiny").read().root)[0]
    words = ["search", bench.scratch / "index", query, "--modality", "visible"]
    return command(bench, *words, "--device", bench.device_name), "start-up and embedding included"


def site_size(bench: Bench) -> int:
    return GALLERIES[bench.size][0]


def build_site(bench: Bench) -> None:
    """A model of SWIFT's default shape, and tracks of ten images from eight cameras, a second apart."""
    architecture = Architecture(pooling="average", neck="none", layers=(2, 3), projection=512)
    encoder = Encoder(resnet18(last_stride=1), architecture)
    model = Model(encoder, {"name": "resnet18", "options": {"last_stride": 1}}, Preprocessing((128, 64)), mirror=False)
    model.save(bench.scratch / "swift.safetensors")
    index, generator = (
        Index(bench.scratch / "site", bench.scratch / "swift.safetensors"),
        torch.Generator().manual_seed(0),
    )
    for start in range(0, site_size(bench), BLOCK):
        rows = np.arange(start, min(start + BLOCK, site_size(bench)))
        vectors = torch.randn(len(rows) // 10, 512, generator=generator).repeat_interleave(10, dim=0)
        vectors += torch.randn(len(rows), 512, generator=generator)
        known = {"camera": rows // 10 % 8, "track": rows // 10, "time": rows}
        index.add_vectors(vectors, [f"crops/{row}.jpg" for row in rows], modality="visible", **known)


def timed(bench: Bench, work: Callable[[], object], repeats: int = 1) -> tuple[float, str]:
    """The median, beside the processor's time, which depends less on what else the machine is doing."""
    began = time.process_time()
    seconds = statistics.median(bench.once(work) for _ in range(repeats))
    return seconds, f"{1000 * (time.process_time() - began) / repeats:.1f} ms of processor time"


def from_pixels(where: Callable[[int], Filter], bench: Bench) -> tuple[float, str]:
    index = Index(bench.scratch / "site", device=bench.device_name)
    pixels = np.random.default_rng(0).integers(0, 256, (160, 70, 3), np.uint8)
    search = partial(index.search, pixels, modality="infrared", where=where(site_size(bench)))
    timed(bench, search, 5)
    return timed(bench, search, 30)


def erase(backend: str, count: int, bench: Bench) -> tuple[float, str]:
    """Scattered images, and others for each contender."""
    (index := Index(bench.scratch / "site", device=bench.device_name)).use(backend)
    rows = np.random.default_rng(0).permutation(site_size(bench))[site_size(bench) - len(index) :][:count]
    return timed(bench, partial(index.remove, [f"crops/{row}.jpg" for row in rows]))


def after_erasing(bench: Bench) -> tuple[float, str]:
    erase("exact", site_size(bench) // 20, bench)
    return from_pixels(lambda _: Filter(), bench)


CASES = [
    Case(
        "search",
        lambda bench: f"the best 10 of {GALLERIES[bench.size][0]:,} x {WIDTH}",
        {
            "reidkit, exact": partial(one_query, "exact"),
            "plain NumPy": plain_numpy,
            "making the faiss codes, once": encode,
            "reidkit, faiss": partial(one_query, "faiss"),
            "reidkit search, faiss": from_the_command_line,
        },
        build,
    ),
    Case(
        "gallery",
        lambda bench: f"from pixels to the best 10 tracks among {site_size(bench):,} x 512, and erasing",
        {
            "one query": partial(from_pixels, lambda _: Filter()),
            "in one camera of eight": partial(from_pixels, lambda _: Filter(camera=3)),
            "in the later half": partial(from_pixels, lambda size: Filter(after=size // 2)),
            "removing 100": partial(erase, "exact", 100),
            "one query, after removing a twentieth": after_erasing,
            "removing 100, faiss": partial(erase, "faiss", 100),
        },
        build_site,
    ),
]
