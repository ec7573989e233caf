"""What keeps millions of images within a GPU's memory, at the toy set's size."""

import pytest
import torch
import torch.nn.functional as F

from reidkit import assigners, memories
from reidkit.clustering import streaming
from reidkit.labels import largest_clusters, least_typical, unit_means
from reidkit.methods import features
from reidkit.methods.cluster_contrast import ModalityClusters
from reidkit.utils import arrays
from reidkit.utils import device as runtime
from reidkit.utils.distributed import World
from reidkit_asm import AugmentedMatching
from support import assert_near, combination, log, weights
from test_devices import AWAY, SecondDevice, is_away

SHORT = ["labeler.epochs=0", "train.epochs=1", "train.evaluate_every=0"]


def test_means_and_least_typical_members_of_float16_blocks_match_a_loop(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 28)
    rows, labels = torch.randn(50, 4).half(), torch.randint(-2, 4, (50,))
    members = [rows[labels == k].float() for k in range(4)]
    centres = torch.stack([F.normalize(each.mean(dim=0), dim=0) for each in members])
    assert_near(unit_means(rows, labels), centres)
    expected = [min(each, key=centre.dot) for each, centre in zip(members, centres, strict=True)]
    assert least_typical(rows, labels, centres).equal(torch.stack(expected))


@pytest.mark.parametrize("method", ["adca", "pgm", "asm", "bmil"])
def test_features_that_stay_on_the_host_give_the_same_clusters_and_losses(train, monkeypatch, method):
    # In a cluster of two, rounding would choose ASM's hard one.
    options, relabel, seen = (
        [*combination("dbscan", method), *SHORT, "labeler.min_samples=3"],
        ModalityClusters.relabel,
        set(),
    )
    whole = train(*options, name="whole")

    def spy(self, labeler, rows, *subset):
        seen.add((rows.dtype, is_away(rows)))
        relabel(self, labeler, rows, *subset)

    monkeypatch.setattr(ModalityClusters, "relabel", spy)
    for module in (features, streaming):
        monkeypatch.setattr(module, "current_world", lambda: World(size=2, device=AWAY))
    monkeypatch.setattr(features, "DEVICE_ROWS", 32)
    monkeypatch.setattr(runtime, "select_device", lambda name: AWAY)
    with SecondDevice():
        streamed = train(*options)
    # There are 64 visible images, and 32 infrared ones.
    assert seen == {(torch.float16, False), (torch.float32, True)}
    for one, other in zip(log(whole), log(streamed), strict=True):
        keys = [key for key in one if key.startswith("loss") or key.endswith(("clusters", "left_out", "r_plq"))]
        assert [other[key] for key in keys] == pytest.approx([one[key] for key in keys], abs=0.02)


def test_capacity_is_every_possible_cluster_until_a_million_images():
    sizes = [7, 2**20, 5_000_000, 32_000_000]
    assert list(map(memories.cluster_capacity, sizes)) == [3, 2**19, 2**19, 2_000_000]


def test_the_smallest_clusters_give_way_with_a_warning(caplog):
    labels = torch.tensor([0, 0, 1, 1, 1, -1, 2, 2, 3, 3, 3])
    assert largest_clusters(labels, 4) is labels and not caplog.text
    assert largest_clusters(labels, 3).tolist() == [0, 0, 1, 1, 1, -1, -1, -1, 2, 2, 2]
    assert "room for 3 of 4 clusters" in caplog.text


@pytest.mark.parametrize(
    ("labeler", "method", "clusters"), [("dbscan", "pgm", 4), ("dbscan", "bmil", 4), ("truth", "pgm", 8)]
)
def test_a_run_keeps_to_its_capacity_but_loses_no_given_label(train, monkeypatch, labeler, method, clusters):
    monkeypatch.setattr(memories, "AMPLE_CLUSTERS", 4)
    assert {entry["visible/clusters"] for entry in log(train(*combination(labeler, method), *SHORT))} == {clusters}


def test_many_clusters_reach_the_assigner_without_a_matrix_of_their_scores(train, monkeypatch):
    match, given = AugmentedMatching.__call__, []
    monkeypatch.setattr(assigners, "DENSE_SCORES", 4)
    monkeypatch.setattr(
        AugmentedMatching, "__call__", lambda self, *scores: given.extend(scores) or match(self, *scores)
    )
    train(*combination("truth", "pgm", "asm"), *SHORT)
    assert [(type(each), each.shape) for each in given] == [(assigners.LazyScores, (8, 8))] * 4


@pytest.mark.parametrize("method", ["adca", "pgm", "asm", "bmil"])
def test_a_checkpoint_whose_memories_had_more_room_resumes(train, monkeypatch, method):
    options = [*combination("dbscan", method), "train.evaluate_every=0"]
    unbroken = train(*options, "train.epochs=2", name="unbroken")
    train(*options, "train.epochs=1")
    monkeypatch.setattr(memories, "AMPLE_CLUSTERS", 20)
    torch.testing.assert_close(weights(train(*options, "train.epochs=2", resume=True)), weights(unbroken))
