from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.cluster import DBSCAN
from torch.utils._python_dispatch import TorchDispatchMode

import references
from reidkit import UsageError
from reidkit.clustering import cluster, dbscan, jaccard_graph, nearest_neighbours, twins
from reidkit.evaluation import rerank
from reidkit.utils import arrays
from reidkit_mmt import radius_from_share
from support import assert_near, blobs, dense, golden

EVERYTHING = 1 - 1e-7


def test_jaccard_and_dbscan_match_the_published_code(device):
    data = golden("jaccard")
    features, options = data["features"].to(device), {"k1": data["k1"], "k2": data["k2"]}
    assert_near(dense(jaccard_graph(features, **options, eps=EVERYTHING)), data["jaccard"])
    labels = cluster(features, **options, eps=data["eps"], min_samples=data["min_samples"])
    assert labels.device.type == device.type
    assert labels.tolist() == data["labels"].tolist()


def test_odd_k1_and_the_classic_variant_match_the_published_code():
    data = golden("jaccard")
    subset = data["features"][: data["subset_size"]]
    for k1, k2, expected in zip(
        data["subset_k1"].tolist(), data["subset_k2"].tolist(), data["subset_jaccard"], strict=True
    ):
        assert_near(dense(jaccard_graph(subset, k1=k1, k2=k2, eps=EVERYTHING)), expected)
    classic = jaccard_graph(subset, k1=20, k2=6, eps=EVERYTHING, variant="classic")
    assert_near(dense(classic), data["subset_jaccard_classic"])


def test_reranking_matches_the_published_code(device):
    data = golden("rerank")
    options = {key: data[key] for key in ("k1", "k2", "lambda_value")}
    assert_near(rerank(data["query"].to(device), data["gallery"].numpy(), **options), data["distance"])


@pytest.mark.parametrize("seed", range(24))
def test_any_size_and_any_blocking_give_the_dense_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    count, k1 = int(rng.choice([1, 2, 3, 9, 40, 70])), int(rng.integers(1, 14))
    k2, variant = int(rng.integers(1, k1 + 1)), ("cluster", "classic")[seed % 2]
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", int(rng.choice([1, 300, 2**24])))
    # Entries of a quarter make products exact, so that ties and duplicates are true ones.
    tied = torch.from_numpy(rng.choice([-0.25, 0.25], (12, 16)))[rng.integers(12, size=count)]
    features = tied if seed % 3 == 0 else F.normalize(blobs(count, 5).double())
    expected, delta = references.jaccard(features, k1, k2, variant)

    graph = jaccard_graph(features, k1=k1, k2=k2, eps=EVERYTHING, variant=variant)
    assert_near(dense(graph), expected, 1e-6)
    eps, min_samples = float(rng.uniform(0.2, 0.9)), int(rng.integers(1, 6))
    wanted = DBSCAN(eps, min_samples=min_samples, metric="precomputed").fit_predict(expected).tolist()
    assert dbscan(graph, eps=eps, min_samples=min_samples).tolist() == wanted
    assert cluster(features, k1=k1, k2=k2, eps=eps, min_samples=min_samples, variant=variant).tolist() == wanted
    if variant == "classic" and count > 2:
        assert_near(rerank(features[:2], features[2:], k1=k1, k2=k2), (0.7 * expected + 0.3 * delta)[:2, 2:], 1e-6)


def test_a_row_is_its_own_first_neighbour_and_ties_go_to_the_lower_index():
    assert nearest_neighbours(torch.eye(2)[[0] * 50], 3).indices[[0, 1, 49]].tolist() == [
        [0, 1, 2],
        [1, 0, 2],
        [49, 0, 1],
    ]


def test_no_array_is_near_n_by_n(monkeypatch):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2**17)
    features = blobs(3000, 150, noise=0.3)
    with Largest() as largest:
        assert cluster(features).max() > 100
    assert 0 < largest.size < 3000**2 / 20


def test_numpy_in_gives_numpy_out_and_lengths_do_not_matter():
    features = blobs(80, 4, noise=0.1)
    labels = cluster((features * (1 + torch.rand(80, 1))).numpy()[::-1][::-1], k1=15)
    assert isinstance(labels, np.ndarray)
    assert labels.tolist() == cluster(features, k1=15).tolist()


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (torch.tensor([[1.0, 0], [0, torch.nan]]), {}, "NaN or infinite values, first in row 1"),
        (torch.empty(0, 4), {}, "non-empty 2-D"),
        (torch.eye(3), {"eps": 1.0}, "below 1"),
        (torch.eye(3), {"k1": 3, "k2": 4}, "k2 from 1 to k1"),
        (torch.eye(3), {"variant": "clasic"}, "Did you mean 'classic'"),
    ],
)
def test_bad_input_names_its_cause(features, options, message):
    with pytest.raises(UsageError, match=message):
        cluster(features, **options)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("k", "among"), [(1, slice(None)), (7, slice(None)), (90, slice(None)), (7, slice(50, 300))])
def test_tiled_neighbours_are_a_stable_sort(monkeypatch, device, tied, k, among):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 4 * 64**2)
    features = (torch.randint(2, (340, 16)) / 2 - 0.25 if tied else blobs(340, 9)).double()
    similarity = (features @ features.T).fill_diagonal_(torch.inf)[:, among]
    found = nearest_neighbours(features.to(device), k, among)
    assert found.indices.cpu().equal(
        (among.start or 0) + similarity.argsort(dim=1, descending=True, stable=True)[:, :k]
    )
    assert_near(found.farthest, 2 - 2 * similarity.amin(dim=1))


@pytest.mark.parametrize("seed", range(12))
def test_crowds_of_identical_rows_give_the_dense_result(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(twins, "CROWD", 1 + seed % 2)
    patterns = torch.from_numpy(rng.choice([-0.25, 0.25], (30, 16)))
    features = patterns[rng.permutation([0] * 30 + [1] * 15 + list(range(30)))]
    k1, k2, variant = int(rng.integers(4, 10)), 1 + seed % 4, ("cluster", "classic")[seed % 3 > 0]
    expected = references.jaccard(features, k1, k2, variant)[0]
    graph = jaccard_graph(features, k1=k1, k2=k2, eps=EVERYTHING, variant=variant)
    assert graph.twins.bincount().max() > 15
    assert_near(dense(graph), expected, 1e-6)
    for eps, min_samples in product([0.11, 0.43, 0.61, 0.87], [1, 2, 4, 25, 33]):
        wanted = DBSCAN(eps, min_samples=min_samples, metric="precomputed").fit_predict(expected)
        assert dbscan(graph, eps=eps, min_samples=min_samples).tolist() == wanted.tolist()
    if variant == "classic":
        distances = np.sort(expected[np.triu_indices(len(expected), 1)])
        distances = distances[distances > 1e-6]
        assert_near(radius_from_share(features, 0.1, k1=k1, k2=k2), distances[: round(0.1 * len(distances))].mean())


def test_identical_rows_add_no_pairs():
    features = blobs(1500, 50, noise=0.3)
    distinct = jaccard_graph(features)
    features[::2] = features[0].clone()
    graph = jaccard_graph(features)
    assert len(graph.first) < len(distinct.first)
    assert dbscan(graph, eps=0.6)[::2].unique().tolist() == [0]
