"""Relabelling: clustering, optimal transport and matching."""

from functools import partial

import numpy as np
import scipy.sparse
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Bench, Case
from benchmarks.training import arithmetic_rate
from reidkit.assigners import cosine_scores
from reidkit.clustering import cluster, dbscan, jaccard_graph
from reidkit.evaluation import label_quality
from reidkit.utils.arrays import row_blocks
from reidkit_asm import ProgressiveMatching
from reidkit_otla import sinkhorn

WIDE = {"small": (2_060, 2048), "sysu": (22_258, 2048), "large": (222_580, 2048)}
NARROW = {"small": (10_000, 128), "sysu": (100_000, 128), "large": (1_000_000, 128)}
COPIES = {"small": (12_000, 128), "sysu": (22_258, 2048), "large": (222_580, 128)}
PLANS = {"small": (2_060, 206), "sysu": (11_909, 395), "large": (119_090, 3_950)}
SHARP = {"small": 500, "sysu": 5_000, "large": 10_000}
MATCHES = {"small": 400, "sysu": 10_000, "large": 90_000}


def people(count: int, width: int, bench: Bench, noise: float = 1.0, each: int = 56) -> tuple[Tensor, Tensor]:
    """Unit rows around random centres, and the centre of each."""
    centres = torch.randn(max(2, count // each), width, device=bench.device)
    owners, rows = torch.randint(len(centres), (count,), device=bench.device), centres.new_empty(count, width)
    for block in row_blocks(count, width):
        rows[block] = F.normalize(rows[block].normal_(std=noise) + centres[owners[block]])
    return rows, owners


def ours(shapes: dict, neighbours: str, bench: Bench) -> tuple[float, str]:
    (features, owners), found = people(*shapes[bench.size], bench), []
    seconds = bench.time(lambda: found.append(cluster(features, neighbours=neighbours)))
    return seconds, f"R_plq {label_quality(owners, found[0]).r_plq:.3f}"


def with_copies(share: float, bench: Bench) -> tuple[float, str]:
    """Black frames and frozen video give many identical rows."""
    (features, _), found = people(*COPIES[bench.size], bench), []
    features[torch.randperm(len(features))[: int(share * len(features))]] = features[0].clone()
    seconds = bench.time(lambda: found.append(cluster(features)))
    return seconds, f"the largest cluster has {int(found[0][found[0] >= 0].bincount().max()):,} rows"


def blocked_search(shapes: dict, bench: Bench) -> tuple[float, str]:
    features, _ = people(*shapes[bench.size], bench)
    blocks = features.split(max(64, 2**25 // len(features)))
    sample = blocks[:24]
    seconds = bench.time(lambda: [(block @ features.T).topk(30) for block in sample])
    return seconds * len(features) / sum(map(len, sample)), "" if sample == blocks else "from a sample of the rows"


def flat_search(shapes: dict, bench: Bench) -> tuple[float, str]:
    import faiss

    features = people(*shapes[bench.size], bench)[0].cpu().numpy()
    sample = features[:4096]
    seconds = bench.time(lambda: faiss.knn(sample, features, 30, faiss.METRIC_INNER_PRODUCT))
    return seconds * len(features) / len(sample), "on the CPU, from a sample of the rows"


def floor(shapes: dict, bench: Bench) -> float:
    count, width = shapes[bench.size]
    return count**2 * width / arithmetic_rate(bench, torch.float32)


def density(theirs: bool, bench: Bench) -> float:
    from sklearn.cluster import DBSCAN
    from sklearn.neighbors import sort_graph_by_row_values

    graph = jaccard_graph(people(WIDE[bench.size][0], 64, bench, noise=0.7)[0])
    if not theirs:
        return bench.time(lambda: dbscan(graph, eps=0.6))
    edges = graph.first.cpu().numpy(), graph.second.cpu().numpy()
    half = scipy.sparse.coo_matrix((graph.distances.cpu().numpy() + 1e-9, edges), shape=(graph.size,) * 2)
    distances = sort_graph_by_row_values((half + half.T).tocsr(), warn_when_not_sorted=False)
    return bench.time(lambda: DBSCAN(0.6, min_samples=4, metric="precomputed").fit(distances))


def transport(theirs: bool, bench: Bench) -> float:
    items, classes = PLANS[bench.size]
    scores = 25 * (3 * torch.randn(items, classes, device=bench.device)).double().log_softmax(dim=1)
    if not theirs:
        return bench.time(lambda: sinkhorn(scores, tolerance=-1, max_iterations=100))
    import ot

    shares, costs = [np.full(count, 1 / count) for count in (items, classes)], -scores.cpu().numpy()
    return bench.time(lambda: ot.sinkhorn(*shares, costs, 1, "sinkhorn_stabilized", 100, stopThr=0, warn=False))


def sharp_transport(bench: Bench) -> tuple[float, str]:
    side, found = SHARP[bench.size], []
    scores = 25 * (10 * torch.randn(side, side, device=bench.device)).double().log_softmax(dim=1)
    return bench.time(lambda: found.append(sinkhorn(scores).iterations)), f"{found[0]:,} iterations"


def matching(bench: Bench) -> tuple[float, str]:
    count, found = MATCHES[bench.size], []
    centres = torch.randn(count, 128, device=bench.device)
    rows, columns = (F.normalize(centres + 1.2 * torch.randn_like(centres)) for _ in range(2))
    seconds = bench.time(lambda: found.append(ProgressiveMatching()(cosine_scores(rows, columns))))
    return seconds, f"{(found[0].cpu() == torch.arange(count)).float().mean():.1%} are matched to their own person"


def transport_floor(bench: Bench) -> tuple[float, str]:
    kernel = torch.rand(PLANS[bench.size], dtype=torch.float64, device=bench.device)
    return 200 * bench.time(kernel.sum), "reading the kernel twice an iteration"


def contenders(shapes: dict, *sources: str) -> dict:
    return {
        **{f"reidkit, {each} neighbours": partial(ours, shapes, each) for each in sources},
        "plain float32 neighbour search alone": partial(blocked_search, shapes),
        "faiss flat neighbour search alone": partial(flat_search, shapes),
        "arithmetic floor of an exact search": partial(floor, shapes),
    }


def describe(shapes: dict, bench: Bench) -> str:
    return "Jaccard and DBSCAN of {:,} x {}".format(*shapes[bench.size])


CASES = [
    Case("cluster", partial(describe, WIDE), contenders(WIDE, "exact")),
    Case("cluster-narrow", partial(describe, NARROW), contenders(NARROW, "exact")),
    Case("cluster-faiss", partial(describe, NARROW), contenders(NARROW, "faiss")),
    Case(
        "cluster-copies",
        partial(describe, COPIES),
        {
            "reidkit, distinct rows": partial(with_copies, 0),
            "reidkit, half the rows identical": partial(with_copies, 0.5),
        },
    ),
    Case(
        "dbscan",
        lambda bench: f"the sparse graph of {WIDE[bench.size][0]:,} rows",
        {"reidkit": partial(density, False), "scikit-learn": partial(density, True)},
    ),
    Case(
        "transport",
        lambda bench: "100 iterations on {:,} x {:,}".format(*PLANS[bench.size]),
        {
            "reidkit": partial(transport, False),
            "POT, stabilised, on the CPU": partial(transport, True),
            "memory floor": transport_floor,
        },
    ),
    Case("transport-sharp", lambda bench: f"sharp scores, {SHARP[bench.size]:,} a side", {"reidkit": sharp_transport}),
    Case("matching", lambda bench: f"PGM's matching of {MATCHES[bench.size]:,} clusters a side", {"reidkit": matching}),
]
