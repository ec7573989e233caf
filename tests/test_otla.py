import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import references
from reidkit import UsageError
from reidkit.labeling import TrueLabeler
from reidkit_otla import OTLA, OptimalTransport, prediction_alignment, reversal_coefficient, reverse_gradient, sinkhorn
from reidkit_otla.method import log_mean_probabilities
from support import assert_near, log


def test_the_reversal_coefficient_follows_its_schedule():
    assert_near(reversal_coefficient(torch.tensor([0, 1000, 5000])), [0, 0.4621, 0.9866], 5e-5)


def test_reversal_changes_only_the_gradient():
    inputs = torch.randn(5, requires_grad=True)
    outputs = reverse_gradient(inputs, torch.tensor(0.3))
    outputs.backward(torch.arange(5.0))
    assert torch.equal(outputs, inputs)
    assert_near(inputs.grad, -0.3 * torch.arange(5.0))


def test_prediction_alignment_gives_the_worked_example_and_detaches_nothing():
    visible = torch.tensor([[2.0, 0, 0], [0, 2, 0]], dtype=torch.float64, requires_grad=True)
    infrared = torch.tensor([[1.0, 0, 1], [0, 2, 1]], dtype=torch.float64, requires_grad=True)
    first, second = prediction_alignment(visible, infrared)
    weights = OTLA.Options().weights
    total = weights.visible_alignment * first + weights.infrared_alignment * second
    assert_near(torch.stack([first, second, total]), [0.3508, 0.1573, 0.1137], 5e-5)
    assert torch.autograd.gradcheck(prediction_alignment, (visible, infrared))


def test_sinkhorn_gives_the_worked_example(device):
    scores = torch.tensor([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4]], dtype=torch.float64, device=device).log()
    transport = sinkhorn(25 * scores)
    assert (transport.iterations, transport.converged) == (31, True)
    assert_near(transport.plan, [[0.25, 0], [0.25, 0], [0.0086, 0.2414], [0, 0.25]], 5e-5)
    assert OptimalTransport()(scores).tolist() == [0, 0, 1, 1]


def test_a_class_that_underflows_still_gets_its_share():
    probabilities = torch.tensor([[0.6, 0.4, 1e-14], [0.3, 0.7, 1e-14], [0.5, 0.5, 1e-14]])
    assert OptimalTransport()(probabilities.log()).tolist() == [0, 1, 2]


@pytest.mark.parametrize("confidence", [0.1, 3, 40, 500])
def test_sinkhorn_equals_the_pure_log_domain_at_any_confidence(confidence):
    logits = confidence * (torch.randn(45, 7).double() + 2 * torch.randn(7))
    log_kernel = 25 * logits.log_softmax(dim=1)
    transport = sinkhorn(log_kernel, max_iterations=800)
    assert_near(transport.plan, references.sinkhorn(log_kernel, transport.iterations), 1e-9)
    assert_near(transport.plan.sum(dim=1), torch.full((45,), 1 / 45), 1e-8)


def test_class_shares_set_the_class_sizes():
    labels = OptimalTransport(class_shares=(1, 3))(torch.randn(200, 2).log_softmax(dim=1))
    assert labels.bincount().tolist() == pytest.approx([50, 150], abs=3)


def test_transport_warns_at_its_cap_and_with_too_few_items_and_refuses_nan(caplog):
    assert len(OptimalTransport(max_iterations=2)(30 * torch.randn(3, 5))) == 3
    assert "not converged after 2" in caplog.text and "3 items for 5 classes" in caplog.text
    with pytest.raises(UsageError, match="NaN"):
        OptimalTransport()(torch.tensor([[0.0, torch.nan]]))


def test_repeated_images_average_probabilities_not_logits():
    rows, images = torch.randn(9, 4).double().log_softmax(dim=1), torch.tensor([0, 1, 2, 0, 0, 1, 3, 3, 0])
    expected = torch.stack([rows[images == image].exp().mean(dim=0).log() for image in range(4)])
    assert_near(log_mean_probabilities(rows - 5000, images, 4), expected - 5000, 1e-9)


def test_the_schedule_is_the_papers():
    rates = [OTLA.Options().optimizer.rate(epoch) for epoch in (0, 4, 9, 19, 20, 49, 50, 80)]
    assert rates == pytest.approx([3.5e-4, 1.75e-3, 3.5e-3, 3.5e-3, 3.5e-4, 3.5e-4, 3.5e-5, 3.5e-5])


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        ([], [(24, 48), (24, 24), (1, 24)]),
        (["hidden_width=1024", "outputs=per_class"], [(1024, 48), (1024, 1024), (8, 1024)]),
    ],
)
def test_the_modality_classifier_has_either_published_shape(train, options, shapes):
    run = train("labeler.name=truth", *(f"method.modality_classifier.{option}" for option in options))
    state = load_file(run / "checkpoints" / "train.safetensors")
    assert [state[f"method.modality_classifier.layers.{layer}.weight"].shape for layer in (0, 3, 6)] == shapes


def test_the_total_is_the_papers_weighted_sum_and_an_epoch_covers_the_larger_modality(train):
    run = train(
        "labeler.name=truth", "train.steps=null", "method.passes=2", "method.modality_classifier.reversal_rate=5"
    )
    entry = log(run)[0]
    terms = [value for key, value in entry.items() if key.startswith("loss/")]
    assert_near(entry["loss"], torch.tensor(terms) @ torch.tensor([1, 1, 0.1, 0.5, 1, 0.1, 0.5]), 1e-4)
    steps = 2 * 64 // 32 + 1
    assert_near(entry["reversal"], reversal_coefficient(5 * torch.arange(1, steps + 1)).mean())


def test_the_modality_loss_is_binary_cross_entropy_with_visible_as_one(train, monkeypatch):
    forward, checked = OTLA.forward, []

    def spy(self, batch):
        logits = []
        with self.modality_classifier.register_forward_hook(lambda module, inputs, output: logits.append(output)):
            output = forward(self, batch)
        targets = (torch.arange(64) < 32).float()[:, None]
        checked.append(output.losses["modality"] - F.binary_cross_entropy(logits[0].sigmoid(), targets))
        return output

    monkeypatch.setattr(OTLA, "forward", spy)
    train("labeler.name=truth")
    assert_near(torch.stack(checked), torch.zeros(6))


@pytest.mark.parametrize("order", ["draw_first", "assign_first"])
def test_labels_lag_one_epoch_only_in_the_released_order(train, monkeypatch, order):
    plan, epochs = OTLA.plan, []

    def spy(self, *args):
        before, running = self.infrared_labels.clone(), self.encoder.neck.running_mean.clone()
        draws = plan(self, *args)
        drawn = draws["infrared"]
        epochs.append([torch.equal(bank[drawn.indices], drawn.labels) for bank in (before, self.infrared_labels)])
        assert (self.infrared_labels >= 0).all(), "images that were not drawn are assigned too"
        assert torch.equal(running, self.encoder.neck.running_mean)
        return draws

    monkeypatch.setattr(OTLA, "plan", spy)
    train("labeler.name=truth", f"method.order={order}", "train.steps=1", "method.sampler.instances=3")
    follows_old, follows_new = zip(*epochs, strict=True)
    assert (follows_old if order == "draw_first" else follows_new) == (order == "assign_first", True, True)


def test_an_epoch_does_not_count_visible_outliers(train, monkeypatch):
    read, planned, plan = TrueLabeler.read, [], OTLA.plan
    monkeypatch.setattr(TrueLabeler, "read", lambda *args: read(*args).where(read(*args) < 5, -1))
    monkeypatch.setattr(OTLA, "plan", lambda *args: planned.append(args[2]) or plan(*args))
    train("labeler.name=truth", "train.steps=null", "train.epochs=1", "method.sampler.instances=2")
    assert planned == [5 * 8 // 8 + 1]
