import csv
import random
import shutil
import tarfile

import numpy as np
import pytest
import torch
from filelock import FileLock

import reidkit
from reidkit import UsageError, runs
from reidkit.evaluation import evaluate
from reidkit.inference import Model
from reidkit.training.checkpoint import Checkpoint
from reidkit.utils.device import Runtime
from reidkit_otla.method import OTLA
from support import (
    CLUSTERING,
    PAIRS,
    assert_near,
    combination,
    log,
    restricted,
    results,
    same_weights,
    timeless,
)

REGDB = "projects/otla/regdb.yaml"


def test_the_sysu_recipe_writes_a_whole_run_that_its_config_repeats(train, toy_root, registry, tmp_path):
    run = train(*CLUSTERING, data=[f"data.root={toy_root}"])
    files = {path.relative_to(run).as_posix() for path in run.rglob("[!.]*.*")}
    checkpoints = {"checkpoints/labeler-visible.safetensors", "checkpoints/train.safetensors"}
    assert files == {
        "config.yaml",
        "inputs.json",
        "metrics.jsonl",
        "results.json",
        "labels.csv",
        "model.safetensors",
        *checkpoints,
    }
    assert len({(run / name).stat().st_mode for name in files}) == 1
    stored = results(run)
    assert [(entry["mode"], entry["trials"]) for entry in stored["results"]] == [("all", 10), ("indoor", 10)]
    for entry in stored["results"]:
        assert 0 <= entry["rank1"] <= entry["rank5"] <= entry["rank10"] <= entry["rank20"] <= 1
        assert 0 < entry["mINP"] <= 1 and 0 < entry["mAP"] <= 1
    assert stored["results"][0]["mAP"] == log(run)[-2]["test/mAP"] != stored["untrained"][0]["mAP"]
    assert len(list(csv.DictReader((run / "labels.csv").read_text().splitlines()))) == 96

    runs.train(run / "config.yaml", output=tmp_path / "again", registry=registry)
    assert same_weights(run, tmp_path / "again")
    assert not same_weights(run, train(*CLUSTERING, "seed=1", name="reseeded"))


@pytest.mark.parametrize(
    ("options", "setting"),
    [
        (["labeler.name=dbscan", *CLUSTERING], "unsupervised"),
        (["labeler.name=dbscan", *CLUSTERING, "labeler.epochs=0", "precision=bf16"], "unsupervised"),
        ([*CLUSTERING, "assigner.name=truth"], "true links"),
        (["labeler.name=truth"], "semi-supervised"),
        (["labeler.name=truth", "assigner.name=truth"], "supervised"),
    ],
)
def test_each_setting_trains_and_is_named_in_the_results(train, options, setting):
    stored = results(train(*options))
    assert stored["setting"] == setting
    assert stored["labels"]["infrared/accuracy"] == 1 or setting != "supervised"
    assert stored["labels"]["infrared/clusters"] >= 2


def test_without_an_assigner_the_infrared_identity_terms_are_off(train):
    entry = log(train("labeler.name=truth", "assigner.name=none"))[1]
    terms = [value for key, value in entry.items() if key.startswith("loss/")]
    assert_near(entry["loss"], torch.tensor(terms) @ torch.tensor([1, 1, 0, 0, 1, 0.1, 0.5]), 1e-4)
    assert entry["infrared/clusters"] == 0


def test_training_lowers_the_loss(train):
    losses = [
        entry["loss/visible_identity"]
        for entry in log(train("labeler.name=truth", "train.epochs=10", "train.steps=12"))[:-1]
    ]
    assert losses[-1] < 0.8 * losses[0]


def test_a_runs_labels_fed_back_as_a_file_give_the_same_model(train):
    first = train(*CLUSTERING)
    assert same_weights(first, train("labeler.name=file", f"labeler.path={first / 'labels.csv'}", name="second"))


@pytest.mark.parametrize(
    ("options", "words", "identical"),
    [
        *((combination(*pair), ["visible", "thermal"], True) for pair in PAIRS),
        (["labeler.name=truth"], ["thermal"], True),
        (["labeler.name=truth"], ["visible"], False),
        (["labeler.name=truth", "assigner.name=truth"], ["thermal"], False),
    ],
)
def test_permuting_hidden_identities_leaves_the_weights_identical(train, regdb, options, words, identical):
    where = {"config": REGDB, "data": [f"data.root={regdb}"]}
    before = train(*options, name="before", **where)
    for word in words:
        listing = regdb / "idx" / f"train_{word}_1.txt"
        paths, labels = zip(*map(str.split, listing.read_text().splitlines()), strict=True)
        listing.write_text(
            "\n".join(map(" ".join, zip(paths, random.Random(0).sample(labels, len(labels)), strict=True)))
        )
    after = train(*options, name="after", **where)
    assert results(before)["data"]["fingerprint"] != results(after)["data"]["fingerprint"]
    assert same_weights(before, after) == identical


def test_test_scores_choose_nothing(train):
    assert same_weights(train(*CLUSTERING, name="watched"), train(*CLUSTERING, "train.evaluate_every=0"))


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_run_interrupted_after_every_checkpoint_ends_as_an_unbroken_one(train, monkeypatch, pair):
    options, save = combination(*pair), Checkpoint.save
    unbroken = train(*options, name="unbroken")

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save", save_and_stop)
    for _ in log(unbroken):
        with pytest.raises(KeyboardInterrupt):
            train(*options, resume=True)
    resumed = train(*options, resume=True)
    assert same_weights(unbroken, resumed)
    assert timeless(unbroken) == timeless(resumed)


def test_a_finished_run_can_be_given_more_epochs(train):
    train("labeler.name=truth", "train.epochs=1")
    longer, unbroken = train("labeler.name=truth", resume=True), train("labeler.name=truth", name="unbroken")
    assert same_weights(longer, unbroken)
    assert timeless(longer) == timeless(unbroken)
    with pytest.raises(UsageError, match="already trained for 3 epochs"):
        train("labeler.name=truth", "train.epochs=2", resume=True)


def test_a_run_is_never_overwritten_or_continued_as_something_else(train, toy_root, tmp_path):
    root = shutil.copytree(toy_root, tmp_path / "data")
    where = {"data": [f"data.root={root}"]}
    run = train("labeler.name=truth", **where)
    stored = {path: path.read_bytes() for path in run.rglob("[!.]*.*")}
    with pytest.raises(UsageError, match="already holds a run"):
        train("labeler.name=truth", **where)
    with pytest.raises(UsageError, match="seed was 0 and is now 1"):
        train("labeler.name=truth", "seed=1", resume=True, **where)
    with FileLock(run / ".lock"), pytest.raises(UsageError, match="Another process"):
        train("labeler.name=truth", resume=True, **where)
    with pytest.raises(UsageError, match="not empty"):
        train("labeler.name=truth", name="data", **where)
    shutil.copy(root / "cam1/0002/0001.jpg", root / "cam1/0001/0001.jpg")
    with pytest.raises(UsageError, match="data set has changed"):
        train("labeler.name=truth", resume=True, **where)
    assert {path: path.read_bytes() for path in stored} == stored


def test_a_nan_loss_is_named_and_the_last_good_checkpoint_is_kept(train, monkeypatch):
    forward = OTLA.forward

    def spoiled(self, batch):
        output = forward(self, batch)
        output.losses["modality"] *= torch.nan if self.steps_taken == 3 else 1
        return output

    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"loss/modality became NaN.*epoch 1, step 1"):
        patch.setattr(OTLA, "forward", spoiled)
        train("labeler.name=truth")
    assert same_weights(train("labeler.name=truth", resume=True), train("labeler.name=truth", name="clean"))


def test_a_corrupt_infrared_image_stops_the_run_before_any_training(train, toy_root, tmp_path):
    root = shutil.copytree(toy_root, tmp_path / "data")
    (root / "cam3/0001/0001.jpg").write_bytes(b"not an image")
    with pytest.raises(UsageError, match=r"cam3/0001/0001\.jpg"):
        train(data=[f"data.root={root}"])
    assert not (tmp_path / "run").exists()


def test_training_leaves_the_callers_generators_alone(train):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    train(*CLUSTERING)
    assert states() == before


def test_evaluate_repeats_the_result_and_refuses_another_trial(train, regdb, registry):
    run = train("labeler.name=truth", config=REGDB, data=[f"data.root={regdb}"])
    cpu = ["device=cpu", "precision=fp32"]
    assert runs.evaluate_run(run, cpu, registry=registry)["results"] == results(run)["results"]
    (reranked,) = runs.evaluate_run(
        run, ["evaluation.rerank=true", "evaluation.modes=thermal_to_visible"], registry=registry
    )["results"]
    assert (reranked["mode"], reranked["reranked"], reranked["trial"]) == ("thermal_to_visible", True, 1)
    with pytest.raises(UsageError, match="trained on 48 of these test images"):
        runs.evaluate_run(run, ["data.trial=2"], registry=registry)
    with pytest.raises(UsageError, match="'model' cannot be set"):
        runs.evaluate_run(run, ["model.backbone=resnet18"], registry=registry)


def test_a_model_can_be_scored_on_another_data_set(train, regdb, registry):
    scored = runs.evaluate_run(
        train("labeler.name=truth"), ["data.name=regdb", f"data.root={regdb}"], registry=registry
    )
    assert [entry["mode"] for entry in scored["results"]] == ["visible_to_thermal", "thermal_to_visible"]


def test_the_model_file_alone_embeds_as_the_run_did(train, regdb, registry, tmp_path):
    run = train("labeler.name=truth", "method.mirror=true", config=REGDB, data=[f"data.root={regdb}"])
    model = Model.open(
        shutil.copy(run / "model.safetensors", tmp_path / "m.safetensors"), Runtime.select("cpu", "fp32"), registry
    )
    inputs = {"protocol": "regdb"}
    for role, word, modality in (("query", "visible", "visible"), ("gallery", "thermal", "infrared")):
        paths, people = zip(
            *map(str.split, (regdb / "idx" / f"test_{word}_1.txt").read_text().splitlines()), strict=True
        )
        inputs[role] = model.embed([regdb / path for path in paths], modality=modality)
        inputs[f"{role}_ids"] = list(map(int, people))
    assert_near(inputs["query"].norm(dim=1), torch.ones(16))
    assert evaluate(**inputs).mAP == pytest.approx(results(run)["results"][0]["mAP"])
    with pytest.raises(UsageError, match="Unknown modality 'sonar'"):
        model.embed([], modality="sonar")
    with pytest.raises(UsageError, match="not a reidkit model"):
        reidkit.load(run / "checkpoints" / "train.safetensors")


def test_the_regdb_recipe_runs_on_real_camera_images(train, tmp_path):
    with tarfile.open(restricted("realpairs/realpairs.tar")) as archive:
        archive.extractall(tmp_path / "real", filter="data")
    stored = results(
        train("labeler.k1=10", "train.evaluate_every=0", config=REGDB, data=[f"data.root={tmp_path / 'real'}"])
    )
    assert [(entry["queries"], entry["gallery_size"]) for entry in stored["results"]] == [(2000, 2000)] * 2
