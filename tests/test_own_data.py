import csv
import json
import os
import shutil
import unicodedata

import pytest
from PIL import Image

from reidkit import UsageError
from reidkit.config import load_experiment
from reidkit.data import UNKNOWN, Dataset, Record, find_images
from reidkit.data.folder import Folder
from reidkit.labeling import FileLabeler
from reidkit.labeling.label_files import read_labels
from support import CLUSTERING, OWN, QUICK, log, results, same_weights, write_manifest

RECIPE = "projects/custom/bmil.yaml"


def test_folders_may_be_nested_linked_and_cluttered(crops, tmp_path):
    plain = Folder(crops).read()
    assert plain.counts() == {"visible training": 80, "infrared training": 40, "query": 0, "gallery": 0}
    assert {record.identity for record in plain.train} == {UNKNOWN}

    (crops / "infrared").rename(crops / "Thermal")
    (crops / "visible/cam1").rename(tmp_path / "elsewhere")
    (crops / "visible/cam1").symlink_to(tmp_path / "elsewhere")
    (crops / "visible/cam2/loop").symlink_to(crops / "visible")
    (crops / "visible/a b/人/c").mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(crops / "visible/a b/人/c/X.WEBP")
    for clutter in ("Thumbs.db", "._0001.jpg", "notes.txt"):
        (crops / "visible" / clutter).touch()
    assert list(Folder(crops).read().counts().values()) == [81, 40, 0, 0]


def test_a_folder_of_other_files_says_what_it_holds(tmp_path):
    (tmp_path / "a.heic").touch()
    with pytest.raises(UsageError, match=r"1 \.heic"):
        find_images(tmp_path)
    (tmp_path / os.fsdecode(b"caf\xe9.jpg")).touch()
    with pytest.raises(UsageError, match="not valid UTF-8"):
        find_images(tmp_path)


def test_a_manifest_adds_cameras_identities_and_a_test_split(crops):
    write_manifest(crops)
    dataset = Folder(crops).read()
    assert list(dataset.counts().values()) == [64, 32, 8, 16]
    for field, part in (("identity", 0), ("camera", 1)):
        pairs = {(getattr(each, field), each.path.split("/")[-1].split("_")[part]) for each in dataset.train}
        assert len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})


SAVED_AS = {
    "semicolons": lambda text, root: text.replace(",", ";"),
    "tabs": lambda text, root: text.replace(",", "\t"),
    "windows": lambda text, root: "\ufeff" + text.replace("/", "\\").replace("\n", "\r\n"),
    "a title and empty rows": lambda text, root: "My crops,,,,\n\n" + text.replace("\n", "\n,,,,\n"),
    "capitals": lambda text, root: (
        text.replace("modality", " Modality").replace(",visible", ",RGB").replace("test", "TEST")
    ),
    "zeros dropped in places": lambda text, root: text.replace(",0001,", ",1,", 3).replace(",0002,", ",2.0,", 3),
    "sorted otherwise": lambda text, root: "\n".join([text.split()[0], *text.split()[:0:-1]]),
    "absolute paths": lambda text, root: text.replace("\nvisible", f"\n{root}/visible"),
    "notes": lambda text, root: text.replace("\n", ",note\n"),
    "a row twice": lambda text, root: text + text.split()[1],
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_manifest_reads_the_same_however_it_was_saved(crops, form):
    path = write_manifest(crops)
    clean = Folder(crops).read()
    path.write_bytes(SAVED_AS[form](path.read_text(), crops).encode())
    assert Folder(manifest=path).read() == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",visible,", ",colour,", r"line 42: the modality 'colour'"),
        (",train", ",val", r"line 2: the split 'val'"),
        (".jpg", ".png", r"line 2: the image .* does not exist"),
        ("identity", "idenity", "Did you mean 'identity'"),
        ("modality", "kind", "no header row"),
        (",0009,test", ",,test", "needs an identity"),
        (",0009,test", ",0001,test", "both training and test"),
        (",0009,test", ",0009,query", "only query and gallery"),
        (",0001,", ",1.23E+11,", "a spreadsheet has rounded"),
        (",train", ",train,extra", "more cells"),
    ],
)
def test_a_wrong_manifest_names_the_cause(crops, old, new, message):
    path = write_manifest(crops)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UsageError, match=message):
        Folder(crops).read()


def test_accents_may_be_stored_apart_from_their_letters(crops):
    (crops / "visible/cam1").rename(crops / "visible/cafe\N{COMBINING ACUTE ACCENT}")
    path = write_manifest(crops)
    clean = Folder(crops).read()
    text = unicodedata.normalize("NFC", path.read_text(encoding="utf-8"))
    path.write_text(text, encoding="utf-8")
    assert Folder(crops).read() == clean
    rows = [row for row in text.replace("identity", "label").split() if not row.endswith("test")]
    (crops / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    assert len(FileLabeler(crops / "labels.csv").read(clean, "visible").unique()) == 8


def test_images_that_a_manifest_leaves_out_are_counted(crops, caplog):
    path = write_manifest(crops)
    path.write_text("\n".join(path.read_text().split()[:-2]))
    assert sum(Folder(crops).read().counts().values()) == 118
    assert "leaves out 2 images" in caplog.text


@pytest.mark.parametrize(
    ("count", "backbone", "steps"), [(90, "resnet18", 25), (1500, "resnet18", 45), (5000, "resnet50", 200)]
)
def test_the_recipe_grows_with_the_set_and_yields_to_overrides(registry, monkeypatch, count, backbone, steps):
    monkeypatch.setattr(
        Folder, "read", lambda self: Dataset(self.root, [Record("a", -1, 1, "infrared")] * count, [], [])
    )
    config = load_experiment(RECIPE, {"data.root": "x", "labeler.eps": 0.4, "data.size": (64, 32)}, registry).config
    assert (config.method.name, config.model.backbone, config.labeler.steps) == ("bmil", backbone, steps)
    assert (config.labeler.eps, config.method.size) == (0.4, [64, 32])


def test_a_switch_among_plain_labelers_keeps_the_self_training(registry, crops):
    own = load_experiment(RECIPE, {"data.root": crops}, registry)
    switched = load_experiment(RECIPE, {"data.root": crops, "labeler.name": "file", "labeler.path": "x"}, registry)
    assert switched.config.labeler.sampler == own.config.labeler.sampler and "k1" not in switched.config.labeler


def test_with_no_identities_a_run_claims_no_accuracy_and_names_do_not_matter(own_run, train, crops, cli):
    stored = results(own_run)
    assert stored["results"] == [] and not any("r_plq" in key or "accuracy" in key for key in stored["labels"])
    assert "visible/stability" in log(own_run, "labeler")[1]
    assert "no test images" in cli("evaluate", own_run, status=2).err
    for number, image in enumerate(sorted(crops.glob("*/*/*"))):
        image.rename(image.with_name(f"{number:03}.jpg"))
    again = train(*OWN, "train.epochs=1", name="again", config=RECIPE, data=[f"data.root={crops}"])
    assert same_weights(own_run, again)
    with pytest.raises(UsageError, match="'truth' needs identities"):
        train("labeler.name=truth", name="truth", data=["data.name=folder", f"data.root={crops}"])


@pytest.mark.parametrize("listed", [False, True])
def test_a_manifest_brings_scores_and_may_know_only_some_people(train, crops, listed):
    path = write_manifest(crops)
    text = path.read_text().replace(",0001,", ",,").replace(",0002,", ",n/a,")
    if listed:
        text = "\n".join(row.replace(",test", ",query" if ",cam1," in row else ",gallery") for row in text.split())
    path.write_text(text)
    run = train("labeler.name=truth", "assigner.name=truth", data=["data.name=folder", f"data.manifest={path}"])
    stored = results(run)
    modes = ["query_to_gallery"] if listed else ["infrared_to_visible", "visible_to_infrared"]
    assert [entry["mode"] for entry in stored["results"]] == modes
    assert (stored["labels"]["infrared/left_out"], stored["labels"]["infrared/accuracy"]) == (8, 1)


def test_check_finds_broken_blank_and_repeated_images(cli, crops):
    check = ["data", "check", "--config", RECIPE, f"data.root={crops}"]
    assert "0 unreadable" in cli(*check).out
    first, second = sorted(crops.glob("visible/cam1/*"))[:2]
    Image.open(first).save(crops / "visible/copy.png")
    Image.new("L", (8, 8)).save(crops / "visible/black.png")
    second.write_bytes(second.read_bytes()[:300])
    found = json.loads(cli(*check, "--json", status=2).out)
    assert found["duplicates"] == [[f"visible/cam1/{first.name}", "visible/copy.png"]]
    assert found["blank"] == ["visible/black.png"] and second.name in found["unreadable"][0]
    skipping = cli(*check, "--json", "data.skip_unreadable=true")
    assert json.loads(skipping.out)["counts"]["visible training"] == 81 and "Skipping 1 unreadable" in skipping.err

    shutil.copy(first, second)
    shutil.copy(first, next(crops.glob("visible/cam1/0009*")))
    write_manifest(crops)
    assert "both training and test" in cli(*check, status=2).err


def test_check_compares_a_benchmark_with_its_published_counts(cli, toy_root):
    printed = cli("data", "check", "--config", "projects/otla/sysu.yaml", f"data.root={toy_root}").out
    assert ["visible", "training", "64", "22,258"] in [line.split() for line in printed.splitlines()]


def test_labels_are_previewed_corrected_and_fed_back(cli, crops, tmp_path):
    (crops / "visible/cam1").rename(crops / "visible/=čam;1")
    options = ["--config", RECIPE, f"data.root={crops}", *QUICK, *OWN]
    cli("label", *options, "--eps", "0.3,0.5", "0.7", "seed=0", "--output", "preview")
    counts = [list(read_labels(tmp_path / f"preview/eps-{eps}.csv").values()).count(-1) for eps in (0.3, 0.5, 0.7)]
    assert counts[0] > counts[1] >= counts[2]
    cli("train", *options, "labeler.epochs=1", "train.epochs=0", "--output", "first")
    first_epoch = log(tmp_path / "first")[0]
    assert first_epoch["visible/left_out"] + first_epoch["infrared/left_out"] == counts[1]
    assert "may hold corrected labels" in cli("label", *options, "--output", "preview", status=2).err

    with (tmp_path / "preview/eps-0.5.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [[row["path"], row["path"].split("/")[-1][:4]] for row in csv.DictReader(file)]
    with (tmp_path / "fixed.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Path", "Label"], *rows])
    own = [word for word in options if not word.startswith(("labeler.k", "labeler.eps", "labeler.min"))]
    cli("train", *own, "labeler.name=file", "labeler.path=fixed.csv", "--output", "second")
    assert [results(tmp_path / "second")["labels"][f"{each}/clusters"] for each in ("visible", "infrared")] == [12, 12]
    cli("label", *own, "labeler.name=file", "labeler.path=fixed.csv")
    assert "12 clusters" in (tmp_path / "runs/custom-bmil-labels/labels.html").read_text()


def test_queries_with_no_match_are_counted_aloud(cli, crops):
    path = write_manifest(crops)
    path.write_text(
        "\n".join(row for row in path.read_text().split() if not row.startswith("visible") or ",0009," not in row)
    )
    printed = cli("train", "--config", RECIPE, f"data.root={crops}", *QUICK, *OWN, "train.epochs=0").out
    assert "Under infrared_to_visible, 2 queries are not scored" in printed and printed.count("not scored") == 1


def test_visible_images_alone_can_train(cli, crops, tmp_path):
    shutil.rmtree(crops / "infrared")
    options = ["--config", RECIPE, f"data.root={crops}", *QUICK, "model.backbone=tiny", *CLUSTERING]
    assert "method.name=none" in cli("train", *options, "model.non_local=0", status=2).err
    cli("train", *options, "method.name=none", "train.report=true", "--output", "run")
    assert "Visible: " in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_every_folder_that_is_named_for_a_modality_is_read(crops, caplog):
    (crops / "infrared/cam3").rename(crops / "infrared_night")
    (crops / "visible/cam1").rename(crops / "RGB 2")
    (crops / "ir_notes").mkdir()
    assert list(Folder(crops).read().counts().values()) == [80, 40, 0, 0]
    (crops / "RGB 2").rename(crops / "stairs")
    assert Folder(crops).read().counts()["visible training"] < 80 and "stairs is not used" in caplog.text
    (crops / "stairs").rename(crops / "visible_test")
    with pytest.raises(UsageError, match="visible_test would be trained on"):
        Folder(crops).read()


def test_a_misnamed_manifest_is_never_passed_over(crops):
    path = write_manifest(crops)
    clean = Folder(crops).read()
    path = path.rename(crops / "Manifest.csv.csv")
    assert Folder(crops).read() == clean
    path.rename(crops / "manifest (1).csv")
    with pytest.raises(UsageError, match="would be ignored"):
        Folder(crops).read()


@pytest.mark.parametrize("heading", ["set", "Subset", "partition"])
def test_test_rows_are_never_trained_on_whatever_their_column_is_called(crops, heading):
    text = (path := write_manifest(crops)).read_text()
    clean = Folder(crops).read()
    path.write_text(text.replace("split", heading))
    assert Folder(crops).read() == clean
    path.write_text(text.replace("split", "usage"))
    with pytest.raises(UsageError, match="column 'usage' says 'test'"):
        Folder(crops).read()


def test_nan_and_na_are_people_unless_written_as_programs_do(crops):
    text = (path := write_manifest(crops)).read_text()
    for number, name in enumerate(["Nan", "Na", "NaN", "nan", "NA"], start=1):
        text = text.replace(f",{number:04d},", f",{name},")
    path.write_text(text)
    dataset = Folder(crops).read()
    found = {int(each.path.split("/")[-1][:4]): dataset.names.get(each.identity) for each in dataset.train}
    assert found == {1: "nan", 2: "na", 3: None, 4: None, 5: None, 6: "6", 7: "7", 8: "8"}
