import copy
import math

import pytest
import torch

from reidkit import UsageError
from reidkit.config import load_experiment
from reidkit.models import Architecture, Encoder, resnet18
from reidkit.optim import SGD, Adam, AdamW, CosineSchedule, ScheduledOptimizer
from reidkit.optim.groups import frozen, parameter_groups
from support import TinyBackbone, assert_near, log, same_weights

CPU = torch.device("cpu")
PLAIN = {
    Adam: lambda values: torch.optim.Adam(values, 0.01, weight_decay=0.1),
    AdamW: lambda values: torch.optim.AdamW(values, 0.01, weight_decay=0.1),
    SGD: lambda values: torch.optim.SGD(values, 0.01, momentum=0.9, nesterov=True, weight_decay=0.1),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_steps_equal_torchs_plain_ones_and_rebind_no_state(kind):
    reference = copy.deepcopy(ours := torch.nn.Linear(3, 2))
    optimizer = ScheduledOptimizer(kind(lr=0.01, weight_decay=0.1, clip_norm=0.5), ours, CPU)
    state = optimizer.state()
    for epoch in range(2):
        optimizer.begin_epoch(epoch, afresh=True)
        plain = PLAIN[kind](reference.parameters())
        for inputs in torch.randn(3, 4, 3):
            for module in (ours, reference):
                module(inputs).square().sum().backward()
            norm = torch.cat([value.grad.flatten() for value in reference.parameters()]).norm()
            for value in reference.parameters():
                value.grad *= min(1, 0.5 / norm)
            optimizer.step()
            plain.step()
            plain.zero_grad()
    assert_near(ours.weight, reference.weight)
    assert all(state[name] is tensor for name, tensor in optimizer.state().items())


def test_the_cosine_starts_after_the_warm_up():
    options = Adam(lr=1.0, warmup_epochs=2, schedule=CosineSchedule(final=0.2))
    expected = [0.5, 1, *(0.6 + 0.4 * math.cos(math.pi * each / 4) for each in range(4))]
    assert [options.rate(epoch, 6) for epoch in range(6)] == pytest.approx(expected)


def test_rates_fall_layer_by_layer_and_norms_do_not_decay():
    encoder = Encoder(resnet18(), Architecture(two_stems=True, non_local=1))
    groups = parameter_groups(encoder, Adam(backbone_factor=0.1, layer_decay=0.5, decay_norms_and_biases=False))
    found = {value: (group["factor"], "weight_decay" not in group) for group in groups for value in group["params"]}
    expected = {
        "neck.weight": (1, False),
        "backbone.layer4.0.conv1.weight": (0.1, True),
        "backbone.non_local.2_1.project.bias": (0.025, False),
        "backbone.infrared_stem.conv1.weight": (0.00625, True),
    }
    assert {name: found[encoder.get_parameter(name)] for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "still"),
    [
        (SGD(frozen_layers=2), lambda name: name.startswith(("backbone.stem", "backbone.first"))),
        (SGD(frozen_batch_norm=True), lambda name: name.startswith("backbone") and "running" in name),
    ],
)
def test_just_what_is_frozen_stays_still_and_it_thaws_afterwards(options, still):
    encoder = Encoder(TinyBackbone())
    before = copy.deepcopy(encoder.state_dict())
    for expected in ({name for name in before if still(name)}, set()):
        with frozen(encoder, options if expected else SGD()):
            optimizer = ScheduledOptimizer(SGD(lr=0.1), encoder.train(), CPU)
            optimizer.begin_epoch(0)
            encoder(torch.randn(4, 3, 16, 8)).embedding.pow(3).sum().backward()
            optimizer.step()
        same = {name for name, value in encoder.state_dict().items() if value.equal(before[name])}
        assert same == expected | {"neck.bias"}


def test_another_optimiser_keeps_the_recipes_rate_and_schedule(registry):
    def load(*words):
        return load_experiment("projects/otla/toy.yaml", words, registry).method.optimizer

    kept = {"lr": 3.5e-3, "backbone_factor": 0.1, "warmup_epochs": 4, "milestones": (16,)}
    assert load("method.optimizer.name=adamw") == AdamW(**kept)
    assert load("method.optimizer=sgd", "method.optimizer.schedule=cosine") == SGD(**kept, schedule=CosineSchedule())
    registry.add("optimizer", "raw", lambda lr=1.0: None)
    with pytest.raises(UsageError, match="subclass of Optimizer"):
        load("method.optimizer.name=raw")


def test_a_run_with_sgd_and_a_plugins_schedule_resumes_exactly(train, registry):
    registry.add("schedule", "halving", lambda: lambda epoch, epochs, options: 0.5**epoch)
    words = ["labeler.name=truth", "train.evaluate_every=0", "model.centring=true", "model.stripes=2"]
    words += ["method.optimizer.name=sgd", "method.optimizer.schedule=halving", "method.optimizer.warmup_epochs=0"]
    words += ["method.optimizer.frozen_layers=1"]
    whole = train(*words, "train.epochs=2", name="whole")
    assert [line["lr"] for line in log(whole, "train") if "lr" in line] == [3.5e-3, 1.75e-3]
    train(*words, "train.epochs=1")
    assert same_weights(whole, train(*words, "train.epochs=2", resume=True))
