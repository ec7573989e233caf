"""Nothing stale, and no score on what a model has seen."""

import json
import shutil

import pytest
import torch
from PIL import Image

from reidkit import UsageError, runs
from reidkit.config import load_experiment
from reidkit.evaluation import evaluate
from reidkit.labeling import Dbscan
from reidkit.utils.files import read_tensors, write_tensors
from support import QUICK, combination, results, write_manifest

REGDB = "projects/otla/regdb.yaml"
UNTRAINED = ["labeler.name=truth", "train.epochs=0"]


def test_what_a_starting_model_has_seen_is_passed_on(train, regdb):
    where = {"config": REGDB, "data": [f"data.root={regdb}"]}
    first = train(*UNTRAINED, name="first", **where) / "model.safetensors"
    second = train(*UNTRAINED, f"model.weights={first}", name="second") / "model.safetensors"
    for weights in (first, second):
        with pytest.raises(UsageError, match="safetensors trained on 48 of these test images"):
            train(*UNTRAINED, "data.trial=2", f"model.weights={weights}", **where)
    with pytest.raises(UsageError, match="trained on 48"):
        train(*combination("mmt", "otla")[:3], "data.trial=2", f"labeler.checkpoints=[{first},{first}]", **where)


def test_renaming_or_rearranging_the_images_does_not_hide_a_leak(own_run, crops, registry, toy_root):
    for overrides in (["data.name=sysu", f"data.root={toy_root}"], [f"data.manifest={write_manifest(crops)}"]):
        with pytest.raises(UsageError, match="trained on 24 of these test images"):
            runs.evaluate_run(own_run, overrides, registry=registry)


def test_a_copy_in_both_splits_or_in_the_source_set_is_refused(train, crops, regdb):
    with pytest.raises(UsageError, match="The source set holds 16 of these"):
        source = ["source.name=regdb", f"source.root={regdb}", "source.trial=2"]
        train(*source, config=REGDB, data=[f"data.root={shutil.copytree(regdb, crops.parent / 'copy')}"])
    write_manifest(crops)
    shutil.copy(next(crops.glob("visible/cam1/0001*")), next(crops.glob("visible/cam1/0009*")))
    with pytest.raises(UsageError, match="The training set holds 1 of these"):
        train(*UNTRAINED, data=["data.name=folder", f"data.root={crops}"])


def test_lists_that_split_one_person_are_refused(train, regdb):
    training, test = (regdb / "idx" / f"{split}_visible_1.txt" for split in ("train", "test"))
    moved, *rest = test.read_text().splitlines(keepends=True)
    training.write_text(training.read_text() + moved)
    test.write_text("".join(rest))
    with pytest.raises(UsageError, match="1 people in both training and test"):
        train(*UNTRAINED, config=REGDB, data=[f"data.root={regdb}"])


def test_resuming_names_each_kind_of_change_and_follows_a_moved_folder(train, regdb, tmp_path):
    def run(root, *overrides):
        return train(*overrides, "train.epochs=0", config=REGDB, data=[f"data.root={root}"], resume=True)

    labels = shutil.copy(
        train(*UNTRAINED, name="given", config=REGDB, data=[f"data.root={regdb}"]) / "labels.csv", tmp_path
    )
    options = ["labeler.name=file", f"labeler.path={labels}"]
    stored = results(run(regdb, *options))
    moved = shutil.copytree(regdb, tmp_path / "moved")
    assert results(run(moved, *options))["data"] == stored["data"]

    image = sorted(moved.glob("Visible/1/*"))[0]
    Image.open(image).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(image)
    listing = moved / "idx/test_thermal_1.txt"
    listing.write_text(listing.read_text().partition("\n")[2])
    with pytest.raises(UsageError, match=f"1 removed, such as Thermal/9/.*1 changed, such as Visible/1/{image.name}"):
        run(moved, *options)
    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace(",0,", ",1,", 1))
    with pytest.raises(UsageError, match=r"1 changed, such as the file of labeler\.path"):
        run(regdb, *options)


def test_a_result_records_what_made_it(train):
    stored = results(train(*UNTRAINED))
    assert {"protocol", "direction", "shots", "trials", "excluded", "feature"} <= stored["results"][0].keys()
    assert (stored["checkpoint"], stored["seed"], stored["processes"]) == ("last epoch", 0, 1)
    assert stored["versions"]["torch"] in torch.__version__ and stored["plugins"]["method"].startswith("otla (reidkit")
    assert len(stored["data"]["fingerprint"]) == len(stored["data"]["contents"]) == 16


def test_one_giant_cluster_is_pointed_out(train, registry, caplog):
    registry.add("labeler", "lumpy", lambda: lambda features, samples: (torch.arange(len(features)) < 4).long())
    train("labeler.name=lumpy", "labeler.epochs=0", "train.epochs=0")
    assert "One of 2 visible clusters holds 60 of the 64 images" in caplog.text and "lower labeler.eps" in caplog.text


def test_a_changed_batch_points_out_the_rate_and_steps(cli, crops):
    check = ["data", "check", "--config", "projects/custom/folder.yaml", f"data.root={crops}"]
    assert "optimizer.lr" not in cli(*check).err
    assert "train.steps" in cli(*check, "method.sampler.batch_size=8").err
    assert "optimizer.lr" not in cli(*check, "method.sampler.batch_size=8", "method.optimizer.lr=1e-4").err


def test_a_model_file_cannot_ask_for_a_pickle(train, cli, crops, tmp_path):
    tensors, description = read_tensors(train(*UNTRAINED) / "model.safetensors")
    options = {"variant": "resnet18", "arguments": {"checkpoint_path": "weights.pth"}}
    for change, message in (
        ({"backbone": {"name": "timm", "options": options}}, "pickle"),
        ({"size": [10**6] * 2}, "2048"),
    ):
        write_tensors(tmp_path / "m", tensors, description | change)
        assert message in cli("embed", "m", crops, "--modality", "visible", "--output", "a.npz", status=2).err
    torch.save(tensors, tmp_path / "weights.pth")
    with pytest.raises(UsageError, match="not a safetensors file"):
        train(*UNTRAINED, f"model.weights={tmp_path / 'weights.pth'}", name="other")


def test_a_training_image_in_another_format_is_refused_in_training_and_in_scoring(train, crops, registry):
    data = ["data.name=folder", f"data.root={crops}"]
    manifest = write_manifest(crops)
    run = train(*UNTRAINED, data=data)
    Image.open(next(crops.glob("visible/cam1/0001*"))).save(crops / "copy.png")
    manifest.write_text(manifest.read_text() + "copy.png,visible,cam1,0009,test\n")
    with pytest.raises(UsageError, match=r"trained on 1 of these test images, such as copy\.png"):
        runs.evaluate_run(run, registry=registry)
    with pytest.raises(UsageError, match="The training set holds 1 of these"):
        train(*UNTRAINED, data=data, name="other")


@pytest.mark.parametrize("recorded", [True, False])
def test_other_images_of_the_training_people_are_refused_but_not_another_sites(train, crops, registry, recorded):
    header, *rows = write_manifest(crops).read_text().splitlines()
    held_out = [row for row in rows if row.endswith("train") and row.split(",")[2] in ("cam1", "cam3")]
    (crops / "manifest.csv").write_text("\n".join([header, *(row for row in rows if row not in held_out)]))
    run = train(*UNTRAINED, data=["data.name=folder", f"data.root={crops}"])
    if not recorded:
        listing = json.loads((run / "inputs.json").read_text())["listing"]
        (run / "inputs.json").write_text(json.dumps({"format": 1, "listing": listing}))
    (crops / "other.csv").write_text("\n".join([header, *held_out]).replace(",train", ",test"))
    with pytest.raises(UsageError, match="trained on 8 of these test people, such as '1'"):
        runs.evaluate_run(run, [f"data.manifest={crops / 'other.csv'}"], registry=registry)

    site = shutil.copytree(crops, crops.parent / "site")
    for image in site.rglob("*.jpg"):
        Image.open(image).transpose(Image.Transpose.FLIP_TOP_BOTTOM).save(image)
    assert runs.evaluate_run(run, [f"data.root={site}", f"data.manifest={site / 'other.csv'}"], registry=registry)


@pytest.mark.parametrize("word", ["assigner.name=None", "method.name=None", "method.name=null", "assigner=None"])
def test_a_null_name_does_not_keep_the_recipes_own(word, registry):
    with pytest.raises(UsageError, match=rf"write {word.split('=')[0].split('.')[0]}\.name=none"):
        load_experiment("projects/asm/toy.yaml", [word], registry)


@pytest.mark.parametrize("cameras", [[0, 1], [1, 4]])
def test_sysu_cameras_that_count_from_zero_are_refused(cameras):
    tags = {"query_ids": [1, 2], "gallery_ids": [1, 2], "query_cameras": [2, 5], "gallery_cameras": cameras}
    with pytest.raises(UsageError, match="If they count from 0, add 1"):
        evaluate(torch.eye(2), torch.eye(2), **tags, protocol="sysu")


def test_a_preview_runs_a_subclass_of_dbscan(registry, toy_root, tmp_path):
    class Striped(Dbscan):
        def __call__(self, features, samples):
            return torch.arange(len(features)) % round(10 * self.eps)

    registry.add("labeler", "striped", Striped)
    words = [*QUICK, "model.backbone=tiny", "labeler.name=striped", "data.scale=tiny", f"data.root={toy_root}"]
    rows = runs.preview_labels("projects/otla/toy.yaml", words, eps=[0.3, 0.7], output=tmp_path, registry=registry)
    assert [row["clusters"] for row in rows] == [3, 7]
