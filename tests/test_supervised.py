import math

import pytest
import torch

from reidkit_supervised import WeightedTriplet
from support import results


@pytest.mark.parametrize("epsilon", [0, 1e-6])
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("scale", [0.3, 4])
def test_the_weighted_triplet_follows_its_formula(squared, scale, epsilon):
    features, labels, losses = scale * torch.randn(9, 8), [0, 0, 0, 1, 1, 2, 2, 2, -1], []
    for anchor in range(8):
        pairs = [(float(features[anchor].dist(features[other])), labels[other] == labels[anchor]) for other in range(8)]
        near, far = [d for d, same in pairs if same], [d for d, same in pairs if not same]
        gap = sum(d * math.exp(d) for d in near) / sum(map(math.exp, near))
        gap -= sum(d * math.exp(-d) for d in far) / (sum(math.exp(-d) for d in far) + epsilon)
        losses.append(math.log1p(math.exp(math.copysign(min(gap**2, 88), gap) if squared else gap)))
    loss = WeightedTriplet(squared, epsilon)(features, torch.tensor(labels))
    assert float(loss) == pytest.approx(sum(losses) / 8, rel=1e-3)


def test_the_default_gives_a_gradient_at_the_distances_of_a_pretrained_network():
    features = torch.randn(16, 512, requires_grad=True)  # They are about 32 apart.
    WeightedTriplet()(features, torch.arange(16) // 4).backward()
    assert features.grad.norm(dim=1).min() > 0


def test_it_trains_on_the_true_identities_and_says_so(cli, toy_root):
    small = [
        "model.backbone=tiny",
        "model.weights=none",
        "model.non_local=0",
        "data.size=[32,16]",
        "train.report=false",
    ]
    small += ["train.epochs=1", "train.steps=2", f"data.root={toy_root}"]
    cli("train", "--config", "projects/supervised/sysu.yaml", "--output", run := toy_root.cwd() / "run", *small)
    assert (results(run)["setting"], results(run)["labels"]["infrared/accuracy"]) == ("supervised", 1)
