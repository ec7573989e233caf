"""The routines that let clustering and matching grow: each against the slow, obvious one."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch.utils._python_dispatch import TorchDispatchMode

import references
from reidkit import UsageError, assigners
from reidkit.assigners import LazyScores, call_assigner, cosine_scores
from reidkit.clustering import approximate, cluster, jaccard, jaccard_graph, nearest_neighbours, neighbours
from reidkit.clustering.selection import Best
from reidkit.labeling import Dbscan, Samples, call_labeler
from reidkit.search import ExactSearch, FaissSearch, backends
from reidkit.utils import arrays, extras
from reidkit_asm import AugmentedMatching, ProgressiveMatching, matching
from reidkit_otla import sinkhorn, transport
from support import assert_near, blobs, dense
from test_devices import AWAY, SecondDevice, is_away


class LargestFloats(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype in (torch.float32, torch.float64):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("values", [[], [3, 0, 3, 1, 0], [2**62, 5, 2**62, 0], [0.5, -0.0, -np.inf, 0.0, 0.5, np.inf]])
def test_stable_sort(values):
    tensor = torch.tensor(values, dtype=None if values else torch.long)
    assert arrays.stable_sort(tensor).tolist() == sorted(range(len(values)), key=values.__getitem__)


@pytest.mark.parametrize("first", [2, 64])
@pytest.mark.parametrize("rising", [0, 1])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_best_of_the_tiles_are_those_of_a_stable_sort(device, first, rising, transposed):
    scores = (torch.randint(40, (9, 500)) + rising * torch.arange(500)).float().to(device)
    best = Best(9, 4, scores.dtype, device)
    for columns in torch.arange(500, device=device).split([first, 3, 97 - first, 300, 100]):
        for rows in torch.randperm(9, device=device).split(5):
            tile = scores[rows][:, columns]
            best.offer(tile.T.contiguous() if transposed else tile, columns, rows, transposed=transposed)
    for found, wanted in zip(best.settle(), scores.sort(descending=True, stable=True), strict=True):
        assert found.equal(wanted[:, :4])


@pytest.mark.parametrize("ratio", [0, 10**6])
def test_scanning_the_overlaps_and_looking_them_up_give_the_dense_result(monkeypatch, ratio):
    monkeypatch.setattr(jaccard, "SCAN_RATIO", ratio)
    features = F.normalize(blobs(90, 4).double())
    expected = torch.as_tensor(references.jaccard(features, 14, 3, "cluster")[0])
    assert_near(dense(jaccard_graph(features, k1=14, k2=3, eps=0.55)), expected.where(expected <= 0.55, 1), 1e-6)


def test_an_inverted_file_that_looks_in_every_cell_is_exact(monkeypatch):
    monkeypatch.setattr(approximate, "QUERIES", 150)
    monkeypatch.setattr(approximate, "FOLLOWED", 0)
    features, among = blobs(500, 20, noise=2).double(), slice(60, 460)
    assert nearest_neighbours(features, 9, among, "faiss").indices.equal(nearest_neighbours(features, 9, among).indices)
    # No cell holds as many as are asked for.
    monkeypatch.setattr(approximate, "PROBES", 1)
    assert nearest_neighbours(features, 300, among, "faiss")[0].equal(nearest_neighbours(features, 300, among)[0])


def test_auto_is_exact_up_to_its_limit_and_needs_no_faiss(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", None)
    monkeypatch.setattr(approximate, "PROBES", 1)
    features = torch.randn(600, 32)
    exact, rough = (nearest_neighbours(features, 5, backend=each).indices for each in ("exact", "faiss"))
    assert not exact.equal(rough)
    for limit, wanted in ((600, exact), (599, rough)):
        monkeypatch.setattr(neighbours, "EXACT_ROWS", limit)
        assert nearest_neighbours(features, 5, backend="auto").indices.equal(wanted)


@pytest.mark.parametrize("backend", ["exact", "faiss"])
def test_half_precision_features_stream_from_the_host(monkeypatch, backend):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2**17)
    monkeypatch.setattr(approximate, "QUERIES", 200)
    monkeypatch.setattr(approximate, "FARTHEST_SAMPLE", 100)
    monkeypatch.setattr(approximate, "FOLLOWED", 2)
    features, labeler = (3 * blobs(600, 30, 512, noise=0.5)).half(), Dbscan(k1=8, neighbours=backend)
    wanted = cluster(features.float(), k1=8, neighbours=backend)
    with LargestFloats() as largest:
        assert call_labeler(labeler, features, Samples(torch.zeros(600), "visible")).equal(wanted)
    assert wanted.max() > 20 and 0 < largest.size < features.numel() / 2
    with SecondDevice():
        labels = cluster(features, k1=8, neighbours=backend, device=AWAY)
        assert is_away(labels) and not is_away(features) and labels.cpu().equal(wanted)


@pytest.mark.parametrize("sparse_below", [0, 1])
@pytest.mark.parametrize("confidence", [0.1, 2, 30])
def test_a_truncated_kernel_gives_the_log_domain_plan(monkeypatch, sparse_below, confidence):
    monkeypatch.setattr(transport, "SPARSE_BELOW", sparse_below)
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2**16)
    log_kernel = 25 * (confidence * (torch.randn(70, 60) + torch.randn(60))).double().log_softmax(dim=1)
    before, wanted = log_kernel.clone(), references.sinkhorn(log_kernel, 600)
    assert_near(sinkhorn(log_kernel, tolerance=-1, max_iterations=600).plan, wanted, 1e-9)
    assert log_kernel.equal(before)


@pytest.mark.parametrize("shares", [[1.0, 0], [1.0], [1, np.nan]])
def test_sinkhorn_refuses_impossible_shares(shares):
    with pytest.raises(UsageError, match="2 positive numbers"):
        sinkhorn(torch.zeros(3, 2), np.array(shares))


def progressive(scores):
    costs, targets = (-scores.double()).exp().numpy(), np.full(len(scores), -1)
    while len(waiting := np.flatnonzero(targets < 0)):
        rows, columns = linear_sum_assignment(costs[waiting])
        targets[waiting[rows]] = columns
    return torch.from_numpy(targets)


def two_sides(rows, columns):
    people = torch.randn(max(rows, columns), 32)
    return [F.normalize((people + torch.randn_like(people))[torch.randperm(len(people))[:n]]) for n in (rows, columns)]


@pytest.mark.parametrize("shape", [(300, 300), (200, 330), (430, 200)])
def test_shortlists_find_the_dense_matching_with_no_dense_matrix(monkeypatch, shape):
    rows, columns = two_sides(*shape)
    other, cam = F.normalize(columns + 0.1 * torch.randn_like(columns)), AugmentedMatching()
    wanted, fused = progressive(rows @ columns.T), progressive(cam.fuse(rows @ columns.T, rows @ other.T))
    assert call_assigner(ProgressiveMatching(), cosine_scores(rows, columns)).targets.equal(wanted)
    monkeypatch.setattr(assigners, "DENSE_SCORES", 2500)
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2**17)
    monkeypatch.setattr(matching, "SHORTLIST", 48)
    with LargestFloats() as largest:
        assert call_assigner(ProgressiveMatching(), cosine_scores(columns, rows).T).targets.equal(wanted)
        assert call_assigner(cam, cosine_scores(rows, columns), cosine_scores(rows, other)).targets.equal(fused)
    assert largest.size < shape[0] * shape[1] / 3


def test_hubs_do_not_fill_the_shortlists(monkeypatch):
    rows, columns = two_sides(300, 300)
    scores = rows @ columns.T + 0.4 * torch.randn(300)
    monkeypatch.setattr(assigners, "DENSE_SCORES", 2500)
    # Lists of the plain best scores agree for about 55% of the rows.
    assert (ProgressiveMatching()(scores) == progressive(scores)).float().mean() > 0.75


@pytest.mark.parametrize("shape", [(150, 150), (40, 200), (200, 70), (300, 1), (1, 300)])
@pytest.mark.parametrize("scale", [0, 1, 1e30])
def test_rows_that_all_want_the_same_columns_are_still_spread_evenly(monkeypatch, shape, scale):
    monkeypatch.setattr(assigners, "DENSE_SCORES", 200)
    monkeypatch.setattr(matching, "SHORTLIST", 4)
    uses = ProgressiveMatching()(scale * torch.randn(shape[1]).expand(shape)).bincount(minlength=shape[1])
    assert uses.sum() == shape[0] and uses.max() - uses.min() <= 1


def test_other_assigners_are_still_given_a_tensor(monkeypatch):
    class Doubled(ProgressiveMatching):
        def __call__(self, scores):
            return super().__call__(2 * scores)

    rows, columns = two_sides(20, 30)
    monkeypatch.setattr(assigners, "DENSE_SCORES", 100)
    assert isinstance(scores := cosine_scores(rows, columns), LazyScores)
    assert call_assigner(lambda scores: scores.argmax(dim=1), scores.T).targets.equal((columns @ rows.T).argmax(dim=1))
    assert call_assigner(Doubled(), scores).targets.equal(progressive(2 * rows @ columns.T))


def test_a_second_openmp_on_macos_is_refused_before_it_loads(monkeypatch, tmp_path):
    (tmp_path / "faiss/.dylibs").mkdir(parents=True)
    (tmp_path / "faiss/__init__.py").write_text("threads = []\nomp_set_num_threads = threads.append\n")
    (library := tmp_path / "faiss/.dylibs/libomp.dylib").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "faiss", None)
    del sys.modules["faiss"]
    monkeypatch.setattr(extras, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.delenv("KMP_DUPLICATE_LIB_OK", raising=False)
    with pytest.raises(UsageError, match=r"OpenMP.*conda-forge"):
        extras.import_faiss()
    assert "faiss" not in sys.modules
    monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", "TRUE")
    assert extras.import_faiss().threads == [1]
    monkeypatch.delenv("KMP_DUPLICATE_LIB_OK")
    library.unlink()
    assert extras.import_faiss().threads == [1]


@pytest.mark.parametrize(("free", "cause"), [(2**20, "too little"), (2**40, "cudaMalloc")])
def test_faiss_without_room_on_the_gpu_gives_way_to_exact_search(monkeypatch, caplog, free, cause):
    def fail():
        raise RuntimeError("cudaMalloc error out of memory")

    faiss = SimpleNamespace(GpuIndexFlatConfig=SimpleNamespace, StandardGpuResources=fail)
    monkeypatch.setattr(backends, "import_faiss", lambda: faiss)
    monkeypatch.setattr(backends, "faiss_runs_on", lambda device: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, free))
    vectors = F.normalize(torch.randn(50, 8))
    assert FaissSearch(vectors.numpy())(vectors[:3], 4)[1].equal(ExactSearch(vectors.numpy())(vectors[:3], 4)[1])
    assert cause in caplog.text
