"""Methods from parts: loss terms, assigners, samplers, and the examples of docs/plugins.md."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from reidkit import UsageError, plugin_files
from reidkit.assigners import Items, call_assigner
from reidkit.augmentation import TEST_VIEW
from reidkit.config import load_experiment
from reidkit.crossmodal import CrossModal
from reidkit.losses import CrossEntropy
from reidkit.methods import Needs
from reidkit.registry import Registry
from reidkit.runs.notes import notes_on
from reidkit.samplers import CrossCameraSampler, draw_images, draw_pairs
from reidkit.testing import check_assigner, check_method
from reidkit.training import Draw, Method, Output
from reidkit_otla import OTLA
from reidkit_spcl import SpCL
from support import CLUSTERING, QUICK, REPOSITORY, SOURCE, TinyBackbone, assert_near, combination, log, results

SHORT = ["labeler.epochs=0", "train.epochs=2", "train.evaluate_every=0"]
JOINT = [each.replace("labeler.", "method.clustering.") for each in CLUSTERING]
UNLABELED = [each for each in QUICK if not each.startswith("labeler.")]


def checkpoint(run):
    return load_file(run / "checkpoints/train.safetensors")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Writes one of the page's files, and returns the command that follows it."""
    monkeypatch.chdir(tmp_path)
    page, discover = (REPOSITORY / "docs/plugins.md").read_text(encoding="utf-8"), Registry.discover

    def with_tiny():
        (registry := discover()).add("backbone", "tiny", TinyBackbone)
        return registry

    def write(name, lines):
        code, command = re.search(rf"```python\n# {name}\n(.*?)```\n\n```sh\n(.*?)```", page, re.DOTALL).groups()
        assert len(code.splitlines()) <= lines
        Path(name).write_text(code)
        return [*shlex.split(command)[1:], "--output", "run", "model.backbone=tiny", "data.scale=tiny"]

    monkeypatch.setattr(Registry, "discover", with_tiny)
    return write


def run_command(*words):
    from reidkit.cli import main

    assert main(list(words)) == 0
    return Path("run")


def test_the_docs_loss_is_trained_saved_and_resumed(example):
    words = [*example("contrast.py", 20), *QUICK, *combination("dbscan", "bmil"), *SHORT]
    name = "method.terms.mine_loss.projection.weight"
    first = checkpoint(run_command(*words, "train.epochs=1"))[name].clone()
    resumed = checkpoint(run := run_command(*words, "--resume"))[name].clone()
    assert first.shape == (128, 24) and not first.equal(resumed)
    entry = log(run, "train")[0]
    own = sum(entry[f"loss/{each}"] for each in ("visible", "infrared", "global"))
    assert_near(entry["loss"], own + 0.5 * entry["loss/mine"], 1e-4)
    run.rename("broken")
    assert checkpoint(run_command(*words))[name].equal(resumed)


def test_the_docs_assigner_runs_and_passes_its_check(example):
    run = run_command(*example("centred.py", 15), *QUICK, *combination("dbscan", "pgm"), *SHORT)
    assert log(run, "train")[0]["loss/cross"] > 0 and results(run)["plugins"]["assigner"] == "centred.py"
    with plugin_files("centred.py"):
        check_assigner(Registry.discover().get("assigner", "centred").factory)


def test_the_docs_method_runs_without_a_labeler_and_takes_further_terms(example):
    words = [*example("joint.py", 60), *UNLABELED, *JOINT, "method.losses.more=triplet"]
    run = run_command(*words)
    assert {entry["stage"] for entry in log(run)} == {"train"} and log(run)[0]["loss/more"] > 0
    run_command("train", "--resume", "--output", "run", "--plugin", "joint.py", "train.epochs=4")
    assert log(run)[-2]["epoch"] == 3
    with plugin_files("joint.py"):
        check_method("joint", ["model.backbone=tiny", *JOINT, "method.losses.more=triplet"])


class Plain(Method):
    """Knows nothing of method.losses."""

    needs = Needs(labeler="none", infrared=False)

    def __init__(self, options, stage, handover):
        super().__init__(stage.encoder(), {"own": 1.0})
        self.images, self.scale = stage.images("visible"), nn.Buffer(torch.ones(()))

    def plan(self, epoch, steps, rng):
        indices = torch.from_numpy(rng.integers(64, size=(steps, 8)))
        return {"some": Draw(self.images, TEST_VIEW, indices, indices // 8)}

    def forward(self, batch):
        return Output({"own": self.scale * self.loss(self.encoder(batch["some"].images).embedding)})

    def loss(self, features):
        return features.abs().mean()


@dataclass(frozen=True, kw_only=True)
class Staged(CrossModal):
    def train(self, stage, handover):
        return stage.fit(Plain(self, stage, handover))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cross_modal_subclass_runs_and_its_own_term_can_be_replaced(registry, train, monkeypatch, compiled):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="eager", fullgraph=True))
    registry.add("method", "staged", Staged)
    registry.add("loss", "three", lambda: lambda features, labels: 3 + 0 * features.sum())
    changes = ["method.losses.own=three", "method.losses.own.weight=2", f"train.compile={compiled}"]
    entry = log(train("labeler.name=truth", "method.name=staged", *changes, *SHORT))[0]
    assert (entry["loss/own"], entry["loss"]) == (3, 6)


def test_a_method_may_have_no_labeler_no_epochs_and_no_infrared_images(registry, cli, crops):
    registry.add("method", "plain", Plain)
    (crops / "infrared").rename(crops.parent / "elsewhere")
    Path("mine.yaml").write_text("method: {name: plain}\ndata: {name: folder}\nmodel: {backbone: tiny}")
    words = ["train", "--config", "mine.yaml", "--output", "run", f"data.root={crops}", *UNLABELED, "train.epochs=0"]
    assert "takes no labeler" in cli(*words, "labeler.name=dbscan", status=2).err
    cli(*words, "train.report=true")
    assert Path("run/model.safetensors").exists() and results(Path("run"))["setting"] == "unsupervised"
    assert "no labeling stage" in cli("label", "--config", "mine.yaml", f"data.root={crops}", status=2).err


@pytest.mark.parametrize("method", ["otla", "adca", "pgm", "asm", "bmil"])
def test_a_further_loss_sees_labels_that_mean_one_person(registry, train, method):
    calls, sizes = [], []

    class Spy:
        def build(self, width, classes):
            sizes.extend([width, classes])

        def __call__(self, features, labels):
            calls.append((features.detach(), labels))
            return features.mean()

    registry.add("loss", "spy", Spy)
    train(*combination("truth", method), *SHORT, "method.losses.extra=spy")
    assert all(
        each.shape == (len(labels), sizes[0]) and 0 <= labels.min() <= labels.max() < sizes[1] for each, labels in calls
    )
    if method == "otla":
        # The first epoch's infrared images have no class.
        assert torch.equal(*calls[0][0].chunk(2)) and not torch.equal(*calls[-1][0].chunk(2))
    else:
        groups = [set(labels.tolist()) for _, labels in calls[: len(calls) // 4]]
        assert len(groups) == 2 + (method == "bmil") and sum(map(len, groups)) == len(set().union(*groups))


def test_own_terms_are_weighted_and_tuned_as_by_the_methods_own_keys(train):
    old = ["method.weights.modality=0.3", "method.metric_loss.margin=2"]
    new = [
        f"method.losses.{each}"
        for each in ("modality.weight=0.3", "visible_metric.margin=2", "infrared_metric.margin=2")
    ]
    first, second, usual = (
        log(train("labeler.name=truth", *SHORT, *words, name=str(number)))[1]["loss"]
        for number, words in enumerate([old, new, []])
    )
    assert first == second != usual
    with pytest.raises(UsageError, match=r"cannot resume.*method\.losses\.modality\.weight"):
        train("labeler.name=truth", *SHORT, new[0], name="2", resume=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modalty.weight=0", "none of this method's terms.*Did you mean 'modality'"),
        ("extra.margin=1", r"method\.losses\.extra\.name is not set"),
        ("modality.weight=-1", "greater than or equal to 0"),
        ("visible_metric.margn=1", r"Did you mean 'method\.losses\.visible_metric\.margin'"),
    ],
)
def test_a_mistake_in_a_term_is_refused_before_any_work(registry, override, message):
    with pytest.raises(UsageError, match=message):
        load_experiment("projects/otla/toy.yaml", [f"method.losses.{override}"], registry)


class Nearest:
    def __call__(self, scores):
        return scores.argmax(dim=1)


@pytest.mark.parametrize(("method", "term"), [("otla", "infrared_identity"), ("pgm", "cross"), ("asm", "soft")])
def test_soft_targets_generalise_hard_ones_and_come_with_features_and_cameras(registry, train, method, term):
    class Soft:
        soft = uses_features = True

        def __init__(self, rest: float = 0.0):
            self.rest = rest

        def __call__(self, scores, rows, columns):
            assert (len(rows.features), len(columns.features)) == scores.shape and rows.modality != columns.modality
            assert not (rows.cameras.any(dim=0) & columns.cameras.any(dim=0)).any()
            return 5 * F.one_hot(scores.argmax(dim=1), scores.shape[1]) + self.rest

    registry.add("assigner", "hard", Nearest)
    registry.add("assigner", "soft", Soft)
    common = [*combination("truth", method), *SHORT, *(["method.order=assign_first"] * (method == "otla"))]
    common += ["train.epochs=1", "method.optimizer.lr=0.01", "train.steps=4"]
    hard, sharp, blurred = (
        log(train(*common, *words, name=str(number)), "train")[0][f"loss/{term}"]
        for number, words in enumerate([["assigner=hard"], ["assigner=soft"], ["assigner=soft", "assigner.rest=1"]])
    )
    assert_near(sharp, hard, 1e-4)
    assert abs(blurred - hard) > 1e-4


def test_items_and_soft_cross_entropy_match_their_formulas():
    features, cameras = F.normalize(torch.randn(5, 3)), torch.tensor([7, 7, 2, 2, 7])
    items = Items.of(features, torch.tensor([0, 0, 0, 1, -1]), cameras, torch.tensor([2, 4, 7]), "visible")
    assert_near(items.cameras, [[1 / 3, 0, 2 / 3], [1, 0, 0]])
    assert_near(items.features, F.normalize(torch.stack([features[:3].sum(dim=0), features[3]])))
    shares = torch.rand(5, 3).softmax(dim=1).index_fill(0, torch.tensor(4), 0)
    assert_near(CrossEntropy(0.1)(features, shares), F.cross_entropy(features[:4], shares[:4], label_smoothing=0.1))
    with pytest.raises(UsageError, match="soft = True"):
        call_assigner(lambda scores: scores, features)


def test_any_sampler_draws_pairs_of_one_class_and_a_wrong_draw_is_explained():
    visible, infrared, rng = torch.arange(20) % 5, torch.tensor([3, 0, -1, 1, 0]), np.random.default_rng(0)
    pairs = draw_pairs(CrossCameraSampler(4, 2), visible, torch.zeros(20).long(), infrared, 9, rng)
    assert visible[pairs.visible].equal(pairs.labels) and infrared[pairs.infrared].equal(pairs.labels)
    for answer, message in (([0, 1], "shape"), ([[0, 5]], "from 0 to 4"), ([[2, 0]], "outliers")):
        with pytest.raises(UsageError, match=message):
            draw_images(lambda *_, answer=answer: answer, infrared, infrared, 1, rng)


def test_otla_and_hcd_take_a_sampler_plugin(registry, train):
    asked = []

    def uniform(labels, cameras, steps, rng):
        asked.append(steps)
        return rng.choice(np.flatnonzero(labels >= 0), (steps, 6))

    registry.add("sampler", "uniform", lambda: uniform)
    words = [each for each in combination("hcd", "otla") if "sampler" not in each]
    run = train(*words, "labeler.sampler=uniform", "method.sampler=uniform", "train.steps=5")
    assert asked.count(5) == 3 and asked.count(2) == 2 and log(run, "train")[2]["loss"] > 0


@pytest.mark.parametrize(
    ("recipe", "words", "said"),
    [
        ("bmil", [], "^$"),
        ("mmt", [], "^$"),
        ("bmil", ["labeler.name=spcl"], "bmil usually clusters.*labeler.name=spcl it keeps"),
        ("bmil", ["labeler.name=mmt", *SOURCE], "stem_relu goes from False to True"),
        (
            "otla",
            ["labeler.name=hcd", "labeler.k1=9"],
            r"recipe: labeler\.eps, labeler\.model\.bn_group_size, labeler\.view\.$",
        ),
        ("bmil", ["method.name=pgm"], r"labeler\.halves"),
    ],
)
def test_the_run_says_what_a_combination_changes(registry, recipe, words, said):
    assert re.search(said, " ".join(notes_on(load_experiment(f"projects/{recipe}/toy.yaml", words, registry))))


def test_a_run_logs_its_notes(train, caplog):
    train(*combination("spcl", "adca"), *SHORT, "train.epochs=0")
    assert "keeps the first stage's pseudo-labels" in caplog.text


def test_a_subclass_keeps_the_recipes_options(registry):
    registry.add("method", "mine", type("Mine", (OTLA,), {}))
    registry.add("labeler", "mine", type("Mine", (SpCL,), {}))
    experiment = load_experiment("projects/otla/toy.yaml", ["method.name=mine", "labeler.name=mine"], registry)
    assert (experiment.method.order, experiment.labeler.k1, experiment.dropped) == ("assign_first", 12, [])


def planning(change):
    def plan(self, epoch, steps, rng):
        change(self, epoch)
        return Plain.plan(self, epoch, steps, rng)

    return plan


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"loss": lambda self, features: features.sum() / features.max().item()}, "reads a value back"),
        ({"loss": lambda self, features: features[features > 0].sum()}, "reads a value back"),
        ({"loss": lambda self, features: features.sum() * len(features.tolist())}, "tolist reads a value back"),
        (
            {
                "plan": planning(lambda self, epoch: setattr(self, "rows", epoch + 2)),
                "loss": lambda self, features: features[: self.rows].sum(),
            },
            "changes between steps",
        ),
        ({"plan": planning(lambda self, epoch: setattr(self, "scale", self.scale + 1))}, "`scale` was replaced"),
    ],
)
def test_check_method_finds_what_a_graph_could_not_replay(registry, faults, message):
    with pytest.raises(AssertionError, match=message):
        check_method(type("Faulty", (Plain,), faults), ["model.backbone=tiny"], registry=registry)


@pytest.mark.parametrize("method", ["otla", "pgm"])
def test_soft_targets_and_further_terms_could_be_replayed(registry, method):
    registry.add("assigner", "soft", type("Soft", (), {"soft": True, "__call__": lambda self, scores: scores.exp()}))
    words = [*combination("truth", method, "soft"), "method.losses.more=triplet", "model.backbone=tiny"]
    check_method(method, words, registry=registry)
