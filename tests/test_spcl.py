import pytest
import torch

from reidkit import UsageError
from reidkit.clustering import dbscan, jaccard_graph
from reidkit_spcl import reliability
from support import assert_near, golden, log


def test_the_self_paced_filter_matches_the_published_code(device):
    data = golden("spcl_selfpaced")
    eps, gap, min_samples = data["eps"], data["eps_gap"], data["min_samples"]
    graph = jaccard_graph(data["features"].to(device), k1=data["k1"], k2=data["k2"], eps=eps + gap)
    for key, radius in (("dbscan", eps), ("dbscan_tight", eps - gap), ("dbscan_loose", eps + gap)):
        assert dbscan(graph, eps=radius, min_samples=min_samples).tolist() == data[key].tolist()
    scores = reliability(graph, eps=eps, eps_gap=gap, min_samples=min_samples)
    assert_near(scores.independence, data["independence"])
    assert_near(scores.compactness, data["compactness"])
    assert_near(scores.threshold(), data["alpha"])
    assert scores.labels(scores.threshold()).tolist() == data["labels"].tolist()


def test_without_a_cluster_there_is_no_threshold_and_every_image_is_alone():
    scores = reliability(jaccard_graph(torch.eye(3), eps=0.62))
    assert scores.threshold() is None
    assert scores.labels(-1).tolist() == [-1] * 3


def test_it_trains_on_single_images_and_then_says_what_to_change(train, tmp_path):
    with pytest.raises(UsageError, match=r"64 visible images gave 0, with 64 left out.*raise labeler\.eps"):
        train("labeler.min_samples=100")
    assert [entry["loss"] > 0 for entry in log(tmp_path / "run")[:2]] == [True, True]
