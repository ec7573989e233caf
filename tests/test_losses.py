import torch
import torch.nn.functional as F

from reidkit.losses import CrossEntropy, Triplet
from support import assert_near


def test_triplet_takes_the_hardest_pair_of_each_anchor():
    features, labels = torch.randn(12, 5, dtype=torch.float64, requires_grad=True), torch.arange(12) % 4
    terms = []
    for anchor, label in zip(features, labels, strict=True):
        farthest = max((anchor - other).norm() for other in features[labels == label])
        nearest = min((anchor - other).norm() for other in features[labels != label])
        terms.append(F.relu(0.3 + farthest - nearest))
    expected, loss = torch.stack(terms).mean(), Triplet()(features, labels)
    assert_near(loss, expected, 1e-9)
    assert_near(*(torch.autograd.grad(each, features)[0] for each in (loss, expected)), 1e-9)


def test_triplet_has_finite_gradients_for_duplicates_and_for_one_class():
    for labels in ([0, 0, 1, 1], [0, 0, 0, 0]):
        features = torch.ones(4, 3, requires_grad=True)
        Triplet()(features, torch.tensor(labels)).backward()
        assert features.grad.isfinite().all()


def test_smoothing_leaves_out_unused_classes():
    logits, labels = torch.randn(6, 4, requires_grad=True), torch.randint(4, (6,))
    loss = CrossEntropy(0.1)(F.pad(logits, (0, 3), value=-torch.inf), labels)
    expected = F.cross_entropy(logits, labels, label_smoothing=0.1)
    assert_near(loss, expected)
    assert_near(*(torch.autograd.grad(each, logits)[0] for each in (loss, expected)))
