"""Scoring and re-ranking from features."""

from functools import partial

import numpy as np
import torch

from benchmarks.clustering import people
from benchmarks.harness import Bench, Case
from benchmarks.training import arithmetic_rate
from reidkit.data import Record
from reidkit.evaluation import Search, evaluate, rerank

TRIALS = {"small": (380, 30), "sysu": (3_803, 301), "large": (38_030, 3_010)}
GALLERIES = {"small": (1_000, 8_000), "sysu": (3_368, 15_913), "large": (10_000, 80_000)}
RERANKED = {"small": (500, 5_000), "sysu": (3_803, 3_010), "large": (5_000, 50_000)}


def trials(bench: Bench) -> tuple[Search, torch.Tensor]:
    """As on SYSU-MM01, each person has about three images in each of ten galleries."""
    queries, entries = TRIALS[bench.size]
    count = queries + 10 * entries
    features, owners = people(count, 2048, bench, noise=4, each=count * 3 // entries)
    cameras = [[3, 6][row % 2] if row < queries else [1, 2, 4, 5][row % 4] for row in range(count)]
    records = [
        Record(str(row), *tags, "visible") for row, tags in enumerate(zip(owners.tolist(), cameras, strict=True))
    ]
    galleries = [records[start : start + entries] for start in range(queries, count, entries)]
    return Search("all", "sysu", records[:queries], galleries), features


def our_trials(bench: Bench) -> tuple[float, str]:
    search, features = trials(bench)

    def score() -> dict:
        return search.score(lambda records: features[int(records[0].path) :][: len(records)])

    return bench.time(score), "Rank-1 {rank1:.4f}, mAP {mAP:.4f}".format(**score())


def per_query(distances: np.ndarray, queries: np.ndarray, gallery: np.ndarray, protocol: str) -> np.ndarray:
    """The mean Rank-1, AP and INP, with the loop in Python and each query's work in NumPy."""
    rows = []
    for order, (person, camera) in zip(distances.argsort(axis=1), queries, strict=True):
        ids, cameras = gallery[order].T
        ids = ids[~((camera == 3) & (cameras == 2) if protocol == "sysu" else (ids == person) & (cameras == camera))]
        if len(places := np.flatnonzero(ids == person) + 1):
            rank = len(np.unique(ids[: places[0]])) if protocol == "sysu" else places[0]
            rows.append((rank == 1, np.mean(np.arange(1, len(places) + 1) / places), len(places) / places[-1]))
    return np.mean(rows, axis=0)


def looped_trials(bench: Bench) -> tuple[float, str]:
    search, features = trials(bench)
    query, *galleries = np.split(
        features.cpu().numpy(), np.cumsum([len(search.queries), *map(len, search.galleries[1:])])
    )
    tags, found = [np.array([each[1:3] for each in records]) for records in (search.queries, *search.galleries)], []

    def score() -> None:
        found[:] = [
            per_query(-(query @ each.T), tags[0], own, "sysu") for each, own in zip(galleries, tags[1:], strict=True)
        ]

    return bench.time(score), "Rank-1 {:.4f}, mAP {:.4f}".format(*np.mean(found, axis=0))


def product_floor(shapes: dict, galleries: int, bench: Bench) -> float:
    queries, entries = shapes[bench.size]
    return galleries * 2 * queries * entries * 2048 / arithmetic_rate(bench, torch.float32)


def one_gallery(scorer: str, bench: Bench) -> tuple[float, str]:
    queries, entries = GALLERIES[bench.size]
    features, owners = people(queries + entries, 2048, bench, noise=3.5, each=25)
    tags = torch.stack([owners.cpu(), torch.randint(6, (len(owners),))], dim=1).numpy()
    query, gallery, asked, offered = features[:queries], features[queries:], tags[:queries], tags[queries:]
    if scorer == "reidkit":
        names = ("query_ids", "query_cameras", "gallery_ids", "gallery_cameras")
        known = dict(zip(names, (*asked.T, *offered.T), strict=True))
        return bench.time(lambda: evaluate(query, gallery, **known, protocol="market")), ""
    # These hold the whole matrix, several times over.
    count = min(queries, 1_000)
    if scorer == "numpy":
        score = partial(per_query, queries=asked[:count], gallery=offered, protocol="market")
    else:
        from torchreid.metrics import evaluate_rank

        known = {"q_pids": asked[:count, 0], "q_camids": asked[:count, 1]}
        score = partial(evaluate_rank, **known, g_pids=offered[:, 0], g_camids=offered[:, 1])
    seconds = bench.time(lambda: score((1 - query[:count] @ gallery.T).cpu().numpy()))
    return seconds * queries / count, "" if count == queries else f"time scaled from {count:,} queries, memory not"


def our_reranking(bench: Bench) -> float:
    queries, entries = RERANKED[bench.size]
    features, _ = people(queries + entries, 2048, bench, noise=3, each=25)
    return bench.time(lambda: rerank(features[:queries], features[queries:]))


def reranking_floor(bench: Bench) -> float:
    queries, entries = RERANKED[bench.size]
    return ((queries + entries) ** 2 + 2 * queries * entries) * 2048 / arithmetic_rate(bench, torch.float32)


def torchreid_reranking(bench: Bench) -> tuple[float | None, str]:
    from torchreid.utils.rerank import re_ranking

    queries, entries = RERANKED[bench.size]
    if queries + entries > 20_000:
        return None, f"not run: each of its dense matrices would take {4 * (queries + entries) ** 2 / 1e9:.0f} GB"
    query, gallery = people(queries + entries, 2048, bench, noise=3, each=25)[0].split([queries, entries])
    pairs = (query, gallery), (query, query), (gallery, gallery)
    return bench.time(lambda: re_ranking(*(torch.cdist(*pair).cpu().numpy() for pair in pairs))), ""


def describe(shapes: dict, bench: Bench) -> str:
    return "{:,} x {:,}, of width 2048".format(*shapes[bench.size])


CASES = [
    Case(
        "trials",
        lambda bench: f"ten of {describe(TRIALS, bench)}",
        {
            "reidkit": our_trials,
            "per-query NumPy loop": looped_trials,
            "arithmetic floor": partial(product_floor, TRIALS, 10),
        },
    ),
    Case(
        "score",
        partial(describe, GALLERIES),
        {
            "reidkit": partial(one_gallery, "reidkit"),
            "per-query NumPy loop": partial(one_gallery, "numpy"),
            "torchreid": partial(one_gallery, "torchreid"),
            "arithmetic floor": partial(product_floor, GALLERIES, 1),
        },
    ),
    Case(
        "rerank",
        partial(describe, RERANKED),
        {"reidkit": our_reranking, "torchreid": torchreid_reranking, "arithmetic floor": reranking_floor},
    ),
]
