"""Seeded properties under extreme inputs. Those of clustering and the metrics are beside their other tests."""

import numpy as np
import pytest
import torch

from reidkit import UsageError
from reidkit.samplers import CrossCameraSampler, PairedSampler
from reidkit.utils.arrays import dot_products, stable_order
from reidkit_asm import AugmentedMatching, ProgressiveMatching
from reidkit_otla import OptimalTransport, sinkhorn

seeds = pytest.mark.parametrize("seed", range(20))


@seeds
def test_sinkhorn_keeps_its_marginals(seed):
    rng = np.random.default_rng(seed)
    items, classes = map(int, rng.choice([1, 2, 7, 40], 2))
    kernel = torch.from_numpy(rng.normal(rng.choice([0, -1e6, 1e6]), rng.choice([0, 1, 30]), (items, classes)))
    kernel[:, 0] -= rng.choice([0, 1e4])
    kernel[0] += rng.choice([0, 1e4])
    shares = torch.from_numpy(10 ** rng.uniform(-rng.choice([0, 6]), 0, classes))
    plan = sinkhorn(kernel, shares, tolerance=1e-5, max_iterations=20_000).plan
    torch.testing.assert_close(plan.sum(dim=1), torch.full((items,), 1 / items).double(), atol=1e-6, rtol=0)
    assert (plan.sum(dim=0) - shares / shares.sum()).abs().max() < 1e-3


@seeds
def test_a_plan_cut_short_is_still_finite_and_gives_each_item_its_mass(seed):
    kernel = 10.0 ** (seed % 8) * torch.from_numpy(np.random.default_rng(seed).normal(size=(9, 5)))
    kernel[seed % 9, seed % 5] = -torch.inf
    plan = sinkhorn(kernel, max_iterations=1 + 37 * seed).plan
    torch.testing.assert_close(plan.sum(dim=1), torch.full((9,), 1 / 9).double(), atol=1e-6, rtol=0)


@seeds
def test_matchers_take_any_shape_and_spread_evenly(seed):
    rng = np.random.default_rng(seed)
    rows, columns = map(int, rng.choice([1, 2, 5, 31], 2))
    scores = torch.from_numpy(rng.normal(size=(rows, columns)).round(seed % 3) * rng.choice([0, 1, 1e3, 1e30]))
    for targets in (ProgressiveMatching()(scores), AugmentedMatching()(scores, -scores)):
        uses = torch.bincount(targets, minlength=columns)
        assert len(targets) == rows and len(uses) == columns and uses.max() - uses.min() <= 1
    targets = OptimalTransport(max_iterations=50)(scores)
    assert len(targets) == rows and 0 <= targets.min() <= targets.max() < columns


@seeds
def test_samplers_are_fair_to_very_uneven_labels(seed):
    rng = np.random.default_rng(seed)
    sizes = torch.tensor([3000, *rng.choice([1, 2, 3, 50], rng.integers(1, 12))])
    labels = torch.cat([(7 * torch.arange(len(sizes))).repeat_interleave(sizes), torch.full((500,), -1)])
    labels, instances = labels[rng.permutation(len(labels))], int(rng.choice([1, 4, 16]))
    drawn = labels[CrossCameraSampler(32, instances)(labels, torch.randint(3, labels.shape), 200, rng)]
    turns = drawn.flatten().bincount()[::7] / torch.where(sizes > 1, instances, 1)
    assert drawn.shape == (200, 32) and len(turns) == len(sizes) and turns.max() < 2 * turns.min()

    pairs = PairedSampler(4, instances)(labels, labels.flip(0), 60, rng)
    assert labels[pairs.visible].equal(pairs.labels) and labels.flip(0)[pairs.infrared].equal(pairs.labels)
    turns = pairs.labels.flatten().bincount()[::7]
    assert len(turns) == len(sizes) and turns.max() < 1.5 * turns.min()
    with pytest.raises(UsageError, match="at least 2 classes"):
        PairedSampler()(labels, torch.zeros(5, dtype=torch.long), 1, rng)


def test_the_packed_sort_is_a_stable_argsort():
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1e-45, -1e-45, 1, -1, 3e38, -3e38])
    values = torch.cat([special[torch.randint(10, (20, 300))], torch.randn(20, 300)], dim=1)
    assert stable_order(values).equal(values.argsort(dim=1, stable=True))


def test_large_products_are_float32_ones_even_under_autocast():
    rows, columns = torch.randn(300, 600)[:, ::2], torch.randn(300, 257).T
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            dot_products(rows, columns), (rows.double() @ columns.double().T).float(), atol=1e-4, rtol=0
        )
