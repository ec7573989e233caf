"""Training in float16, with a scaled loss."""

import copy
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from reidkit.models import Encoder
from reidkit.optim import SGD, Adam, AdamW, ScheduledOptimizer, scaling
from reidkit.training.recording import Recording
from reidkit.utils import device
from reidkit.utils.device import Runtime
from support import TinyBackbone, assert_near, log, results, same_weights

CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class Unfused(SGD):
    """Like most plugins' optimisers, it knows nothing of scaling."""

    def build(self, groups, device):
        return Momentum(groups, {})


class Momentum(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for value in group["params"]:
                value -= group["lr"] * self.state[value]["momentum_buffer"].mul_(0.9).add_(value.grad)


def half_encoder():
    return Encoder(TinyBackbone()).use(Runtime(CPU, "fp16"))


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD, Unfused])
def test_replayed_scaled_steps_equal_unscaled_ones_and_skip_an_overflow(kind, monkeypatch):
    monkeypatch.setattr(scaling, "PATIENCE", 2)
    reference = copy.deepcopy(ours := half_encoder()).use(Runtime(CPU, "fp32"))
    scaled, plain = (ScheduledOptimizer(kind(lr=0.01, clip_norm=60), each, CPU) for each in (ours, reference))

    def step(optimizer, factor):
        optimizer.backward(loss := factor * sum(each.sin().sum() for each in optimizer.parameters.values()))
        optimizer.step()
        return loss

    for optimizer in (scaled, plain):
        optimizer.begin_epoch(0)
    recording, scales = Recording(lambda factor: step(scaled, factor), torch.tensor(1.0)), []
    step(plain, 1.0)
    # The first is clipped and the second is not. The third overflows once it is scaled.
    for factor in (2.0, 0.1, 1e35, 0.5):
        recording.replay(torch.tensor(factor))
        scales.append(float(scaled.scale.value) / scaling.FIRST)
        if factor < 1e35:
            step(plain, factor)
    assert scales == [2, 2, 1, 1]
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())
    torch.testing.assert_close({name: scaled.state()[name] for name in plain.state()}, plain.state())


def test_scaling_saves_a_gradient_that_float16_would_lose():
    encoder, images, found = half_encoder(), torch.randn(4, 3, 16, 8), []
    exact = copy.deepcopy(encoder).use(Runtime(CPU, "fp32"))
    optimizer = ScheduledOptimizer(SGD(), encoder, CPU)
    for each, backward in (
        (exact, torch.Tensor.backward),
        (encoder, torch.Tensor.backward),
        (encoder, optimizer.backward),
    ):
        backward(1e-8 * each(images).pooled.square().sum())
        found.append(each.backbone.stem[0].weight.grad)
        each.zero_grad()
    errors = [float((each - found[0]).norm() / found[0].norm()) for each in (found[1], found[2] / scaling.FIRST)]
    assert errors[0] > 0.5 and errors[1] < 0.05


def test_gradients_that_are_never_finite_reach_the_weights_and_so_stop_the_run():
    optimizer = ScheduledOptimizer(SGD(), encoder := half_encoder(), CPU)
    optimizer.begin_epoch(0)
    for _ in range(25):
        assert encoder.neck.weight.isfinite().all()
        optimizer.backward(torch.inf * encoder.neck.weight.sum())
        optimizer.step()
    assert not encoder.neck.weight.isfinite().any()


def test_a_run_resumes_exactly_and_under_another_automatic_precision(train, monkeypatch):
    words = ["labeler.name=truth", "train.evaluate_every=0", "train.steps=5", "precision=auto"]

    def run(precision, epochs, name):
        monkeypatch.setattr(device, "_fastest_precision", lambda device: precision)
        return train(*words, f"train.epochs={epochs}", name=name, resume=True)

    whole, first = run("fp16", 2, "whole"), run("fp16", 1, "broken")
    assert not same_weights(whole, first) and same_weights(whole, run("fp16", 2, "broken"))
    stored = load_file(whole / "checkpoints/train.safetensors")
    assert stored["adam.loss_scale.good_steps"] > 0 and results(whole)["precision"] == "fp16"
    assert_near(log(run("fp32", 1, "moved"))[0]["loss"], log(whole)[0]["loss"], 0.2)
    assert [len(log(run(precision, epochs, "moved"))) for precision, epochs in (("fp16", 2), ("fp32", 3))] == [3, 4]


@pytest.mark.parametrize(
    ("generation", "auto", "advised"), [(6, "fp32", "fp16"), (7, "fp16", "fp16"), (8, "bf16", "bf16")]
)
def test_each_card_gets_a_precision_that_it_has(monkeypatch, generation, auto, advised):
    monkeypatch.setattr(device, "select_device", torch.device)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 5))
    assert Runtime.select("cuda").precision == auto
    assert f"precision={advised}" in Runtime.select("cuda", "fp32").remedies()[0]
    assert "precision" not in str(Runtime.select("cuda", advised).remedies())
