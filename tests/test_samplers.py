import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from reidkit import UsageError
from reidkit.batch_samplers import ClusterBatchSampler, PairedBatchSampler
from reidkit.samplers import CrossCameraSampler, PairedSampler


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_a_pass_visits_each_label_once_with_companions_from_other_cameras(rng):
    labels, cameras = torch.arange(8).repeat_interleave(12), torch.arange(96) % 3
    labels[:2] = -1
    plan = CrossCameraSampler(batch_size=16, instances=4)(labels, cameras, 6, rng)
    assert plan.shape == (6, 16)
    groups = plan.view(-1, 4)
    assert (labels[groups] == labels[groups[:, :1]]).all()
    assert (cameras[groups[:, 1:]] != cameras[groups[:, :1]]).all()
    assert all(len(set(group)) == 4 for group in groups.tolist())
    assert labels[groups[:, 0]].view(3, 8).sort().values.tolist() == [list(range(8))] * 3


@pytest.mark.parametrize(("cameras", "use_cameras"), [([0] * 6, True), ([0, 0, 0, 0, 0, 1], False)])
def test_without_cameras_companions_are_the_other_members(cameras, use_cameras, rng):
    plan = CrossCameraSampler(4, 4, use_cameras)(torch.zeros(6).long(), torch.tensor(cameras), 30, rng)
    assert all(len(set(batch)) == 4 for batch in plan.tolist())


def test_a_singleton_gives_only_itself(rng):
    plan = CrossCameraSampler(8, 4)(torch.arange(8), torch.zeros(8), 2, rng)
    assert plan.sort().values.tolist() == [list(range(8))] * 2


def test_too_few_clusters_repeat_with_a_warning(rng, caplog):
    labels = torch.tensor([0, 0, 1, 1, -1])
    plan = CrossCameraSampler(64, 4)(labels, torch.zeros(5), 3, rng)
    assert (labels[plan] == 0).sum(dim=1).tolist() == (labels[plan] == 1).sum(dim=1).tolist() == [32] * 3
    assert "2 clusters do not fill a batch" in caplog.text


@pytest.mark.parametrize("cycled", [True, False])
def test_paired_batches_hold_distinct_classes_that_both_modalities_have(cycled, rng):
    visible, infrared = torch.randint(-1, 7, (200,)), torch.randint(-1, 5, (60,))
    pairs = PairedSampler(4, 3)(visible, infrared, 50, rng, cycled=cycled)
    assert torch.equal(visible[pairs.visible], pairs.labels)
    assert torch.equal(infrared[pairs.infrared], pairs.labels)
    assert all(len(set(batch)) == 4 for batch in pairs.labels.tolist())
    assert pairs.labels.unique().tolist() == [0, 1, 2, 3, 4]


def test_cycling_uses_classes_and_images_evenly(rng):
    labels = torch.randint(7, (100,))
    pairs = PairedSampler(4, 3)(labels, labels, 35, rng)
    assert pairs.labels.flatten().bincount().tolist() == [60] * 7
    for images in (pairs.visible, pairs.infrared):
        uses = images.flatten().bincount(minlength=100)
        assert all(uses[labels == label].max() - uses[labels == label].min() <= 1 for label in range(7))


def test_unpaired_batches_cycle_through_every_infrared_image(rng):
    visible = torch.arange(30) % 5
    pairs = PairedSampler(4, 2).unpaired(visible, 23, 3, rng)
    assert torch.equal(visible[pairs.visible], pairs.labels)
    assert pairs.infrared.flatten()[:23].sort().values.tolist() == list(range(23))


def test_paired_classes_repeat_down_to_two_and_then_fail(rng, caplog):
    labels = torch.tensor([0, 0, 1, 1])
    assert PairedSampler(4, 1)(labels, labels, 5, rng).labels.sort().values.tolist() == [[0, 0, 1, 1]] * 5
    assert "repeat" in caplog.text
    with pytest.raises(UsageError, match="at least 2 classes"):
        PairedSampler()(labels, torch.zeros(4).long(), 5, rng)


def test_the_batch_samplers_drive_a_data_loader():
    labels = torch.arange(-1, 9).repeat(12)
    sampler = ClusterBatchSampler(labels.tolist(), batch_size=12, instances=4, seed=3)
    first, second = (torch.stack(list(DataLoader(labels, batch_sampler=sampler))) for _ in range(2))
    assert first.shape == (len(sampler), 12) == (9, 12) and first.min() == 0 and not first.equal(second)
    assert (first.view(-1, 4) == first.view(-1, 4)[:, :1]).all()
    sampler.set_epoch(1)
    assert labels[torch.tensor(list(sampler))].equal(second)

    paired = PairedBatchSampler(labels, labels[:40], classes=3, instances=2, steps=5)
    batches = torch.stack(list(DataLoader(ConcatDataset([labels, 100 + labels[:40]]), batch_sampler=paired)))
    assert batches.shape == (5, 12) and batches[:, 6:].equal(100 + batches[:, :6])
