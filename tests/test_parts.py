"""What the documented parts have in common: outliers, autocast and NumPy."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from reidkit import UsageError
from reidkit.clustering import nearest_neighbours
from reidkit.labels import centroids, renumber
from reidkit.losses import CrossEntropy, Triplet
from reidkit.memories import ClusterMemory, HybridMemory
from reidkit.samplers import CrossCameraSampler, PairedSampler
from reidkit_bmil import PrototypeMemory, balanced_graph
from reidkit_mmt import radius_from_share, soft_cross_entropy, soft_triplet
from reidkit_otla import prediction_alignment, sinkhorn
from support import assert_near, blobs

WIDTH = 8
LABELS = torch.tensor([-1, 0, 3, -1, 1, 0, 3, -2, 1, 0, -1, 2])


def cluster_memory(rule):
    memory = ClusterMemory(4, WIDTH, rule=rule)
    memory.reset(blobs(4, 4, WIDTH))
    return memory


def hybrid_memory():
    memory = HybridMemory(6, WIDTH)
    memory.bank.copy_(blobs(6, 4, WIDTH))
    memory.labels.copy_(torch.tensor([0, 0, 5, 5, 2, 3]))
    return memory


def prototype_memory():
    memory = PrototypeMemory(4, WIDTH)
    memory.reset(blobs(8, 4, WIDTH), torch.arange(8))
    return memory


MEMORIES = {rule: partial(cluster_memory, rule) for rule in ("each", "hard", "mean")}
MEMORIES |= {"hybrid": hybrid_memory, "prototypes": prototype_memory}
LOSSES = MEMORIES | {
    "cross-entropy": CrossEntropy,
    "smoothed": partial(CrossEntropy, 0.1),
    "triplet": Triplet,
    "soft triplet": lambda: soft_triplet,
    "taught triplet": lambda: lambda features, labels: soft_triplet(features, labels, features[:, :3]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_that_of_the_batch_without_its_outliers(name):
    loss, features = LOSSES[name](), blobs(12, 4, WIDTH).requires_grad_()
    found, expected = loss(features, LABELS), loss(features[LABELS >= 0], LABELS[LABELS >= 0])
    assert expected > 0
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(each, features)[0] for each in (found, expected)))
    nothing = loss(features, torch.full((12,), -1))
    assert nothing == 0 and not torch.autograd.grad(nothing, features)[0].any()


@pytest.mark.parametrize("name", MEMORIES)
@pytest.mark.parametrize("labels", [LABELS, LABELS.where(LABELS != 0, -1).clamp(max=2)])
def test_an_outlier_writes_nothing(name, labels):
    memory, features = MEMORIES[name](), blobs(12, 4, WIDTH)
    expected, untouched = copy.deepcopy(memory), copy.deepcopy(memory.state_dict())
    memory.update(features, torch.full((12,), -1))
    torch.testing.assert_close(memory.state_dict(), untouched, atol=0, rtol=0)
    memory.update(features, labels)
    expected.update(features[labels >= 0], labels[labels >= 0])
    torch.testing.assert_close(memory.state_dict(), expected.state_dict())


def test_the_hybrid_memory_gives_each_outlier_a_class_of_its_own():
    memory, features, rows = hybrid_memory(), blobs(6, 4, WIDTH), torch.arange(6)
    expected = memory(features, rows)
    memory.labels[4:] = -1
    assert_near(memory(features, rows), expected)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_changes_no_loss_and_no_write(name, dtype):
    loss, features = LOSSES[name](), F.normalize(1 + 0.05 * torch.randn(12, WIDTH)).to(dtype)
    plain, labels = copy.deepcopy(loss), torch.arange(12) % 4
    with torch.autocast("cpu", torch.bfloat16):
        found = loss(features, labels)
    assert_near(found, plain(features.float(), labels))
    if name in MEMORIES:
        with torch.autocast("cpu", torch.bfloat16):
            loss.update(features, labels)
        plain.update(features.float(), labels)
        torch.testing.assert_close(loss.state_dict(), plain.state_dict())


@pytest.mark.parametrize("loss", [prediction_alignment, soft_cross_entropy])
def test_autocast_changes_no_loss_between_logits(loss):
    logits = (5 * torch.randn(2, 12, WIDTH)).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        found = loss(*logits)
    torch.testing.assert_close(found, loss(*logits.float()))


KEEP_THE_KIND = {
    "centroids": centroids,
    "renumber": lambda features, labels: renumber(labels),
    "neighbours": lambda features, labels: nearest_neighbours(features, 3),
}
OTHERS = {
    "balanced graph": lambda features, labels: balanced_graph(features[:6], features[6:], k1=4, k2=2),
    "radius": lambda features, labels: radius_from_share(features, 0.1, k1=4, k2=2),
    "sinkhorn": lambda features, labels: sinkhorn(features, abs(features[0])),
    "alignment": lambda features, labels: prediction_alignment(features[:6], features[6:]),
    "sampler": lambda features, labels: CrossCameraSampler(4, 2)(labels, labels % 2, 2, np.random.default_rng(0)),
    "pairs": lambda features, labels: PairedSampler(2, 2)(labels, labels, 2, np.random.default_rng(0)),
}


@pytest.mark.parametrize("name", [*KEEP_THE_KIND, *OTHERS, *LOSSES])
def test_numpy_gives_what_torch_gives(name):
    part, features = (KEEP_THE_KIND | OTHERS).get(name) or LOSSES[name](), blobs(12, 4, WIDTH)
    found, expected = part(features.numpy(), LABELS.numpy().astype(np.int32)), part(features, LABELS)
    for one, other in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert_near(one, other)
        assert isinstance(one, np.ndarray) == (name in KEEP_THE_KIND)


def test_neighbours_do_not_depend_on_the_rows_lengths():
    features = blobs(40, 4)
    scaled = features * (1 + 9 * torch.rand(40, 1))
    torch.testing.assert_close(nearest_neighbours(scaled, 5), nearest_neighbours(features, 5))


@pytest.mark.parametrize("part", [Triplet(), CrossEntropy(), centroids])
def test_too_few_labels_are_refused(part):
    with pytest.raises(UsageError, match="labels must be 12 integers"):
        part(blobs(12, 4), LABELS[:1])
