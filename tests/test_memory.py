"""Training in little memory: recomputing, the count that chooses it, and changing a stage that has not begun."""

import copy
import logging
import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

from reidkit import UsageError, inference
from reidkit.config import load_experiment
from reidkit.data import ImageSet
from reidkit.data.images import kept_on_host
from reidkit.models import Architecture, Encoder, resnet50
from reidkit.models.recomputing import Budget, Saving
from reidkit.runs import fitting
from reidkit.runs.fitting import GB, fit_recipe, step_images
from reidkit.training.recording import Recording
from reidkit.training.step import Step
from reidkit.utils.counting import Tally, faked
from support import QUICK, REPOSITORY, TinyBackbone, combination, log, same_weights, torchrun, weights

GROUPS, BLOCKS, BOTH = Saving(groups=True), Saving(blocks=True), Saving(groups=True, blocks=True)
BUDGETS = {GROUPS: Budget(6, 0, True), BLOCKS: Budget(0, 99, True), BOTH: Budget(0, 0, True)}
each_saving = pytest.mark.parametrize("saving", BUDGETS, ids=["groups", "blocks", "both"])


def pair(budget, backbone=None):
    """A plain encoder and its limited copy. The source pass changes the layers' settings before the backward pass."""
    plain = Encoder(backbone or TinyBackbone(), Architecture("learned_gem", bn_group_size=4, two_stems=True))
    limited = copy.deepcopy(plain).limit(budget)
    for encoder in (plain, limited):
        encoder.add_source_norms()
    return plain, copy.deepcopy(limited)


def batch():
    return [torch.randn(count, 3, 16, 8) for count in (8, 6, 9)]


def loss_of(encoder, visible, infrared, source):
    features = encoder(visible, infrared, levels=True)
    outputs = [features.embedding, *features.levels, encoder(source, source=True).embedding]
    return sum((each.sin() * torch.arange(len(each))[:, None]).mean() for each in outputs)


def assert_same_step(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    gradients = [{name: value.grad for name, value in each.named_parameters()} for each in (first, second)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@each_saving
def test_a_saving_step_gives_the_whole_steps_gradients_and_running_statistics(saving):
    assert BUDGETS[saving].saving([5, 5, 4]) == saving
    encoders, calls = pair(BUDGETS[saving]), []
    encoders[1].backbone.first[0].register_forward_hook(lambda *_: calls.append(1))
    for images in (batch(), batch()):
        for encoder in encoders:
            loss_of(encoder, *images).backward()
    assert_same_step(*encoders)
    # Two steps, each with three groups and two of the source, or with two whole passes.
    assert len(calls) == 2 * (5 if saving.groups else 2) * (1 + sum(saving))


def test_random_layers_draw_as_in_the_whole_step():
    backbone, images = TinyBackbone(), batch()
    backbone.first.append(nn.Dropout(0.5))
    assert not fitting._count(Encoder(copy.deepcopy(backbone)), (16, 8), "whole").separable
    encoders, later = pair(Budget(0, 0, separable=False), backbone), []
    for encoder in encoders:
        torch.manual_seed(1)
        loss_of(encoder, *images).backward()
        later.append(torch.rand(()))
    assert_same_step(*encoders)
    assert later[0] == later[1]


def test_a_saving_step_compiles_as_one_graph():
    (plain, limited), counter = pair(BUDGETS[BOTH]), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *images: limited(*images).embedding, backend=counter, fullgraph=True, dynamic=False)
    for _ in range(2):
        images = torch.randn(2, 4, 3, 16, 8)
        for run in (compiled, lambda *images: plain(*images).embedding):
            run(*images).sin().sum().backward()
    assert_same_step(plain, limited)
    assert counter.frame_count == 1


def test_a_saving_step_can_be_recorded_and_replayed():
    plain, limited = pair(BUDGETS[BOTH])
    learning = [[each for each in encoder.parameters() if each.requires_grad] for encoder in (plain, limited)]

    def gradient(encoder, values, images):
        found = torch.autograd.grad(loss_of(encoder, *images), values, allow_unused=True)
        return torch.cat([each.flatten() for each in found if each is not None])

    first, second = batch(), batch()
    replayed = Recording(lambda images: gradient(limited, learning[1], images), first).replay(second)
    gradient(plain, learning[0], first)
    torch.testing.assert_close(replayed, gradient(plain, learning[0], second), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(limited.state_dict(), plain.state_dict())


def test_processes_that_save_memory_take_the_same_step(tmp_path):
    assert torchrun(str(REPOSITORY / "tests/recomputing_worker.py"), cwd=tmp_path).count("compared 6") == 2


def test_the_tally_follows_a_known_peak():
    with faked(nn.Identity()), Tally() as tally:
        first = torch.empty(1000)
        second = (first[:500] + 1).relu_()
        del first
        second = second.half()
    assert (tally.peak, tally.now) == (6000, 1000)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_counts_as_random_only_with_dropout(dropout):
    with faked(nn.Identity()), Tally() as tally:
        nn.functional.scaled_dot_product_attention(*torch.empty(3, 2, 2, 8, 8), dropout_p=dropout)
    assert tally.random == (dropout > 0)


def table():
    """The rows of docs/memory.md: the recipes that share their figures, and then those."""
    rows = {}
    for path in sorted(REPOSITORY.glob("projects/*/*.yaml")):
        fits = [fit_recipe(path, memory) for memory in (12, 24, 80)]
        assert all(fit.fits for fit in fits), path
        cells = []
        for fit in fits:
            marks = [word for word in Saving._fields if any(getattr(each.saving, word) for each in fit.stages.values())]
            cells.append(", ".join([f"{fit.peak:.1f}", *marks, *(["host"] if fit.on_host else [])]))
        rows.setdefault((path.parent.name, *cells), []).append(f"`{path.stem}`")
    return [f"| {project} | {', '.join(names)} | {' | '.join(cells)} |" for (project, *cells), names in rows.items()]


def test_every_recipe_fits_12_gb_as_the_docs_say():
    def split(rows):
        text = "\n".join(rows)
        return re.sub(r"\d+\.\d", "", text), list(map(float, re.findall(r"\d+\.\d", text)))

    counted = table()
    written = re.findall(r"^\| \w+ \| `.* \| \d+\.\d.*\|$", (REPOSITORY / "docs/memory.md").read_text(), re.MULTILINE)
    (words, peaks), (written_words, written_peaks) = split(counted), split(written)
    assert words == written_words and peaks == pytest.approx(written_peaks, abs=0.15), "\n".join(counted)
    assert inference._batch_size(torch.device("cuda")) == fitting.EMBEDDED


def test_a_whole_count_of_asms_pass_stays_within_the_estimate_from_one_group(registry):
    stage = fit_recipe("projects/asm/sysu.yaml", 12).stages["method"]
    experiment = load_experiment("projects/asm/sysu.yaml", ["data.root=x", "precision=bf16", "device=cpu"], registry)
    with torch.device("meta"):
        encoder = Encoder(resnet50(), experiment.method.model, bf16=True).limit(stage.budget)
    with faked(encoder):
        images = [torch.empty(256, 3, 288, 144, memory_format=torch.channels_last) for _ in range(2)]
        with Tally() as tally:
            encoder(*images).embedding.sum().backward()
    estimate = 128 * fitting._costs(experiment, experiment.method, "whole").image
    assert stage.saving == GROUPS and tally.peak == pytest.approx(estimate, rel=0.05) and estimate < 7 * GB


@pytest.mark.parametrize(
    "words",
    [
        combination("dbscan", "bmil"),
        [*combination("mmt", "otla"), "labeler.pretraining.epochs=0"],
        ["labeler.name=truth", "method.name=supervised", "model.non_local=0"],
    ],
    ids=["dbscan+bmil", "mmt+otla", "supervised"],
)
def test_the_counted_batches_are_those_that_the_methods_pass(train, registry, monkeypatch, words):
    forward, passed = Encoder.forward, []

    def spy(encoder, visible=None, infrared=None, **options):
        if torch.is_grad_enabled():
            passed.append([len(each) for each in (visible, infrared) if each is not None])
        return forward(encoder, visible, infrared, **options)

    monkeypatch.setattr(Encoder, "forward", spy)
    run = train(*words, "labeler.epochs=1", "labeler.steps=1", "train.epochs=1", "train.steps=1")
    experiment = load_experiment(run / "config.yaml", [], registry)
    stages = [step_images(experiment, each) for each in fitting._stages(experiment).values()]
    expected = [sizes for sizes, passes in stages for _ in range(passes)]
    # BMIL's iteration has a second step.
    assert passed == expected + expected[-1:] * (experiment.config.method.name == "bmil")


def test_a_run_in_little_memory_says_so_and_trains_alike_and_one_in_too_little_is_refused(train, registry, caplog):
    words = ["labeler.name=truth", "method.sampler.instances=32", "model.bn_group_size=64", "train.epochs=1"]
    words += ["method.optimizer.name=sgd", "train.evaluate_every=0"]
    settings = [*QUICK, "model.backbone=tiny", "data.name=toy", *words]
    experiment = load_experiment("projects/otla/sysu.yaml", settings, registry)
    memory = fitting.fit_experiment(experiment, 80, training=96).stages["method"].plain_peak - 0.001
    with pytest.raises(UsageError, match=r"needs about 1\.0 GB.*has 0\.5 GB.*precision=bf16.*memory=1\.1"):
        train(*words, "memory=0.5")
    with caplog.at_level(logging.INFO, "reidkit"):
        small = train(*words, f"memory={memory}")
    assert "the method takes one batch-norm group at a time" in caplog.text
    torch.testing.assert_close(weights(small), weights(train(*words, name="whole")))
    train(*words, "memory=80", "train.epochs=2", resume=True)


def test_a_network_that_cannot_be_counted_still_trains(train, registry, caplog):
    class Branching(TinyBackbone):
        def forward(self, maps):
            return super().forward(maps if maps.sum() > 0 else -maps)

    registry.add("backbone", "branching", Branching)
    assert log(train("labeler.name=truth", "model.backbone=branching", "train.epochs=1", "memory=12"))
    assert "memory cannot be counted" in caplog.text


def test_images_stay_on_the_host_when_they_are_told_to(monkeypatch):
    class Pixels:
        nbytes = 1

        def to(self, device):
            return device

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (GB, GB))
    pixels, gpu = Pixels(), torch.device("cuda")
    with kept_on_host():
        assert ImageSet(pixels, None, "visible", gpu).pixels is pixels
    assert ImageSet(pixels, None, "visible", gpu).pixels == gpu


def test_a_stage_without_a_checkpoint_may_change_and_one_with_a_checkpoint_may_not(train, monkeypatch):
    words = [*combination("dbscan", "asm"), "labeler.epochs=1", "train.epochs=1", "train.evaluate_every=0"]
    changed = [*words, "method.sampler.batch_size=4", "method.losses.more.name=triplet", "train.steps=1"]
    call, trained = Step.__call__, []

    def failing(step, batch):
        trained.append(type(step.method).__name__)
        if trained[-1] == "ASM" and len(batch["own/visible/0"].images) > 4:
            raise torch.OutOfMemoryError
        return call(step, batch)

    monkeypatch.setattr(Step, "__call__", failing)
    with pytest.raises(UsageError, match="too little memory"):
        train(*words)
    for word in ("labeler.steps=3", "method.name=pgm", "seed=1"):
        with pytest.raises(UsageError, match=f"{word.split('=')[0]} was"):
            train(*words, word, resume=True)
    with pytest.raises(UsageError, match="too little memory"):
        train(*words, "method.sampler.batch_size=6", resume=True)
    trained.clear()
    run = train(*changed, resume=True)
    assert trained == ["ASM"] and same_weights(run, train(*changed, name="unbroken"))

    for name in ("model.safetensors", "labels.csv", "results.json"):
        (run / name).unlink()
    with pytest.raises(UsageError, match="batch_size was 4 and is now 2"):
        train(*changed, "method.sampler.batch_size=2", resume=True)
