"""Files that released versions wrote, from tests/stored. They are never regenerated."""

import json
import shutil

import pytest

import reidkit
from reidkit.labeling.label_files import read_labels
from reidkit.search import Index
from support import PAIRS, REPOSITORY, assert_near, log, results, weights


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(REPOSITORY / "tests/stored/runs-format-1.zip", tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", list(map("-".join, PAIRS)))
def test_a_format_1_run_embeds_scores_and_resumes(cli, stored, name):
    run, images = stored / name, sorted(stored.glob("people/cam3/0009/*"))
    vectors = reidkit.load(run, precision="fp32").embed(images, modality="infrared")
    assert_near(vectors, json.loads((stored / "embeddings.json").read_text())[name], 1e-3)
    scored = json.loads(cli("evaluate", run, "--json", "precision=fp32").out)
    assert scored["results"][0]["mAP"] == pytest.approx(results(run)["results"][0]["mAP"], abs=0.01)

    before, labels, lines = weights(run), read_labels(run / "labels.csv"), log(run)
    cli("train", "--resume", "--output", run, "train.report=false")
    assert all(weights(run)[key].equal(value) for key, value in before.items())
    assert (read_labels(run / "labels.csv"), log(run)) == (labels, lines)
    cli("train", "--resume", "--output", run, "train.epochs=2", "train.report=false")
    assert log(run)[: len(lines) - 1] == lines[:-1] and log(run)[-2]["epoch"] == 1


def test_format_1_results_and_tables_are_drawn(cli, stored):
    cli("report", "spcl-otla")
    assert "Retrievals" in (stored / "spcl-otla/report.html").read_text(encoding="utf-8")
    assert "quality_and_accuracy.png" in cli("figures", "table").out


def test_a_format_1_index_is_searched_and_grows(cli, stored):
    shutil.unpack_archive(REPOSITORY / "tests/stored/index-format-1.zip", stored)
    index, image = Index("index", "dbscan-asm", precision="fp32"), sorted(stored.glob("people/cam3/0009/*"))[0]
    assert len(index) == 4001
    assert index.search(image, modality="infrared", within="any")[0]["matches"][0]["path"] == "known"
    assert index.add("people/cam1", modality="visible") == 20
    assert (
        index.search("people/cam1/0002", modality="visible", within="visible", top=1)[0]["matches"][0]["score"] > 0.9999
    )
