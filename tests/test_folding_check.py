"""The folded network proves itself before it is trusted. A GPU's failures are injected on a CPU."""

import threading

import pytest
import torch
import torch.nn.functional as F

from reidkit import inference
from reidkit.augmentation import Normalize
from reidkit.data import ImageSet
from reidkit.data.images import to_unit_range
from reidkit.inference import Embedder, embed, folding_fault
from reidkit.models import Architecture, Encoder, folding, resnet18
from support import assert_near

SIZE = (32, 16)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(inference, "_doubted", lambda encoder: True)
    monkeypatch.setattr(inference, "_WARNED", threading.Event())


@pytest.fixture
def encoder():
    return Encoder(resnet18(), Architecture(two_stems=True, layers=(2,)))


def fuse(monkeypatch, change):
    """Puts in fused kernels, of which the one that adds the shortcut passes its result through `change`."""
    monkeypatch.setattr(folding, "_fuses", lambda maps: True)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", lambda *arguments: F.conv2d(*arguments).relu())

    def add_relu(maps, weight, shortcut, alpha, *rest):
        return change((F.conv2d(maps, weight, *rest) + shortcut).relu())

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)


def raising(error, batch=None):
    def change(maps):
        if batch in (None, len(maps)):
            raise error
        return maps

    return change


FAILURES = {
    "RuntimeError: unable to find an engine": raising(RuntimeError("unable to find an engine.\nA second line")),
    "away from those of float32": lambda maps: maps.roll(1, dims=1),
    "overflow": lambda maps: maps * torch.inf,
}


@pytest.mark.parametrize("reason", FAILURES)
def test_a_failure_gives_the_unfolded_networks_vectors_and_one_line(encoder, monkeypatch, caplog, reason):
    pixels = torch.randint(256, (40, *SIZE, 3), dtype=torch.uint8)
    images = ImageSet(pixels, torch.zeros(40), "infrared", torch.device("cpu"))
    with monkeypatch.context() as patch:
        patch.setattr(inference, "folded", lambda encoder: encoder)
        wanted = embed(encoder, images, mirror=True)
    draws, state = torch.get_rng_state(), {name: value.clone() for name, value in encoder.state_dict().items()}
    fuse(monkeypatch, FAILURES[reason])
    assert reason in folding_fault(encoder, SIZE) and not caplog.records
    assert torch.get_rng_state().equal(draws)
    for _ in range(2):
        assert embed(encoder, images, mirror=True).equal(wanted)
    (line,) = caplog.messages
    assert reason in line and "\n" not in line
    assert encoder.training and all(value.equal(state[name]) for name, value in encoder.state_dict().items())


@pytest.mark.parametrize("half", [False, True])
def test_sound_kernels_pass(encoder, monkeypatch, half):
    fuse(monkeypatch, lambda maps: maps)
    encoder.bf16 = half
    assert folding_fault(encoder, SIZE) is None and encoder.bf16 is half


def test_rounding_that_the_unfolded_network_shares_is_no_failure(encoder):
    images = Normalize()(to_unit_range(torch.randint(256, (8, *SIZE, 3))))
    # A neck that takes away what all images share magnifies the rounding of what is left.
    encoder.neck.running_mean.copy_(encoder.eval()(images).pooled.mean(dim=0).detach())
    exact, encoder.bf16 = F.normalize(encoder(images).embedding), True
    embedder = Embedder(encoder, mirror=False)
    assert (embedder(images, "visible") - exact).norm(dim=1).max() > inference.TOLERANCE
    assert embedder.fault is None


def test_each_stem_is_proved_once(encoder):
    embedder, images, calls = Embedder(encoder.eval(), mirror=False), torch.randn(2, 3, *SIZE), []
    encoder.backbone.stem.register_forward_hook(lambda *_: calls.append(1))
    embedder.fast.backbone.infrared_stem[0].bias.add_(10)
    for _ in range(3):
        embedder(images, "visible")
    assert len(calls) == 1 and embedder.fault is None
    assert_near(embedder(images, "infrared"), F.normalize(encoder(infrared=images).embedding))
    assert embedder.fault


def test_a_kernel_that_is_missing_for_a_later_shape_is_survived(encoder, monkeypatch):
    fuse(monkeypatch, raising(RuntimeError("CUDNN_STATUS_NOT_SUPPORTED"), batch=1))
    embedder, images = Embedder(encoder.eval(), mirror=False), torch.randn(2, 3, *SIZE)
    embedder(images, "visible")
    assert embedder.fault is None
    assert_near(embedder(images[:1], "visible"), F.normalize(encoder(images[:1]).embedding))
    assert "NOT_SUPPORTED" in embedder.fault


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError("no room"), MemoryError(), RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED")],
)
def test_running_out_of_memory_is_no_failed_check(encoder, monkeypatch, caplog, error):
    fuse(monkeypatch, raising(error))
    embedder = Embedder(encoder.eval(), mirror=False)
    with pytest.raises(type(error)):
        embedder(torch.randn(2, 3, *SIZE), "visible")
    assert embedder.fast is not encoder and not caplog.records


def test_folding_is_not_blamed_for_bad_input_or_diverged_weights(encoder, caplog):
    embedder = Embedder(encoder.eval(), mirror=False)
    with pytest.raises(RuntimeError, match="channels"):
        embedder(torch.randn(2, 4, *SIZE), "visible")
    encoder.neck.weight.data.fill_(torch.nan)
    assert embedder(torch.randn(2, 3, *SIZE), "visible").isnan().all()
    assert embedder.fault is None and not caplog.records
