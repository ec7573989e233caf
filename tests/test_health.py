"""The verdict, the confidence intervals and a run's account of its time."""

import copy
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file

from reidkit.config import load_experiment
from reidkit.data import MODALITIES, Dataset, ImageSet, Record
from reidkit.evaluation import Search
from reidkit.evaluation.health import image_findings
from reidkit.evaluation.intervals import identity_interval
from reidkit.methods.cluster_contrast import ClusterContrast
from reidkit.runs.health import examine, image_figures
from reidkit.runs.inputs import Inputs
from reidkit.runs.witness import Side, whitened_centroids
from reidkit.training import estimate, loop
from reidkit.utils.files import write_tensors
from support import QUICK, REPOSITORY, TinyBackbone, assert_near, combination, log, results

PEOPLE, EACH = 30, 6
LABELS = torch.arange(PEOPLE).repeat_interleave(EACH)


def photographs(people, modality):
    """Each person is a pattern of blocks. It is the same in both modalities, since the witness is a random network."""
    looks = F.interpolate(people, size=(32, 16))[LABELS].permute(0, 2, 3, 1).expand(-1, -1, -1, 3)
    pixels = (230 * looks + 20 * torch.rand(looks.shape)).byte().contiguous()
    return ImageSet(pixels, torch.zeros_like(LABELS), modality, torch.device("cpu"))


@pytest.fixture
def verdict(registry, tmp_path):
    """Examines a run that is sound, but for what the arguments change."""
    backbone, weights = TinyBackbone(), tmp_path / "start.safetensors"
    for parameter in backbone.parameters():
        if parameter.ndim == 4:
            torch.nn.init.kaiming_normal_(parameter)
    save_file(backbone.state_dict(), weights)
    words = [*QUICK, "data.name=toy", "model.backbone=tiny", "model.stripes=4", "model.columns=2"]
    words += ["model.non_local=0"]
    experiment, assigning = (load_experiment(f"projects/{name}/sysu.yaml", words, registry) for name in ("pgm", "otla"))
    start = experiment.encoder(experiment.last_procedure.model)
    everyone = torch.rand(2, PEOPLE, 1, 4, 2)

    def run(
        shared=True, modalities=MODALITIES, labels=LABELS, links=LABELS, spoil=None, weights=weights, assigns=False
    ):
        people = dict(zip(MODALITIES, everyone[[0, 0 if shared else 1]], strict=True))
        images = {modality: photographs(people[modality], modality) for modality in modalities}
        encoder = copy.deepcopy(start)
        if spoil:
            encoder.head.register_forward_hook(lambda module, inputs, output: spoil(output))
        own = dict.fromkeys(modalities, labels) | ({"infrared": links} if assigns else {})
        method = SimpleNamespace(encoder=encoder, labels=lambda: own, links=lambda: links)
        inputs = Inputs({"a.jpg": "0123 train"}, [], [], {})
        known = {f"{modality}/colour": 5.0 for modality in modalities}
        health = examine(
            replace(assigning if assigns else experiment, weights=weights), method, start, images, inputs, known
        )
        return health["verdict"], " ".join(health["reasons"])

    return run


@pytest.mark.parametrize(
    ("change", "expected", "words"),
    [
        ({}, "good", "clear match in the other modality"),
        ({"modalities": ["visible"]}, "good", "hold together"),
        ({"shared": False}, "doubtful", "few people are in both modalities"),
        ({"links": (LABELS + 7) % PEOPLE}, "failed", "links agree with only"),
        ({"assigns": True}, "good", "clear match"),
        ({"assigns": True, "shared": False}, "doubtful", "few people"),
        ({"assigns": True, "links": torch.arange(len(LABELS)) % PEOPLE}, "failed", "links agree with only"),
        ({"spoil": torch.ones_like}, "failed", "same embedding"),
        ({"spoil": torch.randn_like}, "failed", "worse than its start"),
        ({"spoil": torch.randn_like, "modalities": ["visible"]}, "failed", "worse than its start"),
        ({"labels": LABELS.clamp(max=9)}, "failed", "one cluster holds 70%"),
        ({"labels": LABELS * 0 - 1}, "failed", "in no cluster"),
        ({"labels": LABELS * 0 - 1, "modalities": ["visible"]}, "failed", "in no cluster"),
        ({"labels": torch.arange(len(LABELS)) % 37, "modalities": ["visible"]}, "doubtful", "may mix people"),
        ({"weights": "none"}, "doubtful", "cannot tell"),
    ],
)
def test_the_verdict_names_what_went_wrong(verdict, change, expected, words):
    found, reasons = verdict(**change)
    assert (found, words in reasons) == (expected, True), reasons


def test_weights_that_trained_on_these_images_are_no_witness(verdict, tmp_path):
    write_tensors(path := tmp_path / "model.safetensors", TinyBackbone().state_dict(), {"trained_on": ["0123"]})
    found, reasons = verdict(weights=path)
    assert found == "doubtful"
    assert "trained on these images" in reasons


def test_thinning_keeps_a_bounded_and_even_sample():
    labels = torch.tensor([1] * 12 + [0] * 2 + [2] * 7)
    side = Side(None, torch.arange(len(labels)), labels).thinned(3)
    assert side.rows.tolist() == [0, 4, 8, 12, 13, 14, 17, 19]


def test_whitening_agrees_with_the_covariance():
    features, labels = [torch.randn(20, 30).double() for _ in range(2)], torch.arange(20) % 5
    means = [torch.stack([rows[labels == each].mean(0) for each in range(5)]) for rows in features]
    residuals = torch.cat([rows - own[labels] for rows, own in zip(features, means, strict=True)])
    variances, axes = torch.linalg.eigh(residuals.T @ residuals)
    scales = torch.cat([torch.ones(20), (1 + variances[20:] / variances[20]).rsqrt()])
    for found, own in zip(whitened_centroids(features, [labels, labels]), means, strict=True):
        assert_near(found, F.normalize((own - own.mean(0)) @ axes @ scales.diag() @ axes.T))


@pytest.mark.parametrize(
    ("visible", "infrared", "size", "words"),
    [
        ("colour", "grey", (64, 128), []),
        ("colour", "colour", (64, 128), []),
        ("grey", "tinted", (300, 800), []),
        ("grey", "colour", (64, 128), ["swapped"]),
        ("tinted", "colour", (64, 128), ["swapped"]),
        ("colour", "grey", (320, 240), ["whole frames", "whole frames"]),
    ],
)
def test_swapped_folders_and_whole_frames_are_seen_in_the_images(tmp_path, visible, infrared, size, words):
    colour = np.random.default_rng(0).integers(0, 255, (4, 2, 3))
    looks = {"colour": colour, "grey": colour[..., [0, 0, 0]], "tinted": colour[..., :1] * [1, 0.6, 0.9]}
    for modality, look in zip(MODALITIES, (visible, infrared), strict=True):
        Image.fromarray(looks[look].astype(np.uint8)).resize(size, 0).save(tmp_path / f"{modality}.png")
    dataset = Dataset(tmp_path, [Record(f"{each}.png", -1, 1, each) for each in MODALITIES], [], [])
    findings = list(image_findings(image_figures(dataset)))
    assert all(word in finding.reason for word, finding in zip(words, findings, strict=True))


@pytest.mark.parametrize(("people", "shape"), [(10, (2, 2)), (35, (4.5, 0.5)), (100, (1, 2))])
def test_intervals_cover_the_true_rate_when_a_persons_queries_go_together(people, shape):
    rng, covered = np.random.default_rng(1), []
    for _ in range(150):
        identities = np.repeat(np.arange(people), rng.integers(5, 30, people))
        low, high = identity_interval(rng.random(len(identities)) < rng.beta(*shape, people)[identities], identities)
        covered.append(low <= shape[0] / sum(shape) <= high)
    assert 0.91 <= np.mean(covered) < 1


def test_an_interval_is_jeffreys_for_one_query_a_person_and_repeats_do_not_narrow_it():
    from scipy.stats import beta

    right, people = np.arange(40) < 30, np.arange(40)
    assert_near(identity_interval(right, people), beta(30.5, 10.5).ppf([0.025, 0.975]), 0.01)
    assert_near(identity_interval(right.repeat(9), people.repeat(9)), identity_interval(right, people))
    assert identity_interval(np.ones(40), people) == [pytest.approx(0.94, abs=0.01), 1]


def test_a_search_resamples_the_identities_of_the_queries_that_it_scored():
    gallery = [Record(f"g{each}", each, 1, "visible") for each in range(4)]
    queries = [Record(f"q{each}", each, 2, "infrared") for each in (9, 0, 0, 0, 1, 2, 3)]
    vectors = dict(zip([*gallery, *queries], torch.eye(4)[[0, 1, 2, 3, 0, 0, 0, 0, 1, 0, 0]], strict=True))
    entry = Search("m", "regdb", queries, [gallery]).score(lambda records: torch.stack([vectors[r] for r in records]))
    people = np.array([0, 0, 0, 1, 2, 3])
    assert_near(entry["intervals"]["rank1"], identity_interval(people < 2, people))
    assert_near(entry["intervals"]["mAP"], identity_interval(1 / np.array([1, 1, 1, 1, 3, 4]), people))


def test_a_run_shows_its_verdict_intervals_notes_and_time(cli, toy_root, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def taking(seconds, function):
        def slow(*arguments):
            clock.now += seconds
            return function(*arguments)

        return slow

    for module in (loop, estimate):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    for name, seconds in {"start": 1000, "plan": 60, "after_step": 30, "finish": 500}.items():
        monkeypatch.setattr(ClusterContrast, name, taking(seconds, getattr(ClusterContrast, name)))
    monkeypatch.setattr(ClusterContrast, "notes", lambda self: {"chosen_<k>": 0.25})
    words = [*QUICK, "model.backbone=tiny", "data.name=toy", "data.scale=tiny", f"data.root={toy_root}"]
    words += [*combination("dbscan", "none"), "labeler.steps=12"]
    printed = cli("train", "--config", REPOSITORY / "projects/otla/sysu.yaml", "--output", "run", *words)
    stored, interval = results(run := tmp_path / "run"), "95% confidence intervals over identities"
    assert printed.err.count("labeler: about 12 minutes left") == 1
    assert [entry["seconds"] for entry in log(run)] == [1420, 420, 500]
    assert (stored["training_seconds"], stored["notes"]) == (2340, {"chosen_<k>": 0.25})
    assert f"Health: {stored['health']['verdict']}." in printed.out
    assert interval in printed.out
    assert interval in cli("evaluate", run).out
    cli("report", run, "--no-pictures")
    page = (run / "report.html").read_text()
    assert page.index("cannot tell") < page.index("<h2>Results") < page.index(interval) < page.index("chosen &lt;k&gt;")

    del stored["health"], stored["notes"]
    for entry in stored["results"]:
        del entry["intervals"]
    (run / "results.json").write_text(json.dumps(stored | {"format": 1}))
    cli("report", run, "--no-pictures")
    assert "Health:" not in (run / "report.html").read_text()
