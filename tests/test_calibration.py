import json
from dataclasses import replace
from statistics import NormalDist

import pytest
import torch
import torch.nn.functional as F

from reidkit import UsageError
from reidkit.search import Index
from reidkit.search.calibration import Evidence, calibrated, evidence_of
from reidkit.search.items import Item
from reidkit.utils.files import file_digest
from support import assert_near, blobs, write_manifest


def test_a_threshold_gives_the_rate_at_any_size():
    """Independent cosines have a known rate of false alarms."""
    cosines = (0.05 * torch.randn(3000, 500)).topk(256).values.numpy()
    evidence = Evidence("infrared", "visible", False, cosines, 500, 3000)
    (curve,) = calibrated([evidence], 0.1, {"visible": 500}, "queries").curves
    rates = {size: 1 - NormalDist(0, 0.05).cdf(curve.at(size)) ** size for size in (20, 500, 3000, 10**7)}
    assert 0 < rates.pop(10**7) < 0.1 and list(rates.values()) == pytest.approx([0.1] * 3, abs=0.025)
    with pytest.raises(UsageError, match=r"needs 30,000 infrared queries, and there are 3,000.*0\.001 or more"):
        calibrated([evidence], 0.0001, {"visible": 500}, "queries")


def test_evidence_leaves_out_the_person_and_counts_a_track_once():
    vectors, people = blobs(24, 24, 8), torch.arange(24) // 2 % 6
    items = [Item(None, "visible" if row < 12 else "infrared", track=str(row // 2)) for row in range(24)]
    found = {each[:3]: each for each in evidence_of(items, vectors, people)}
    single, pooled = found["infrared", "visible", False], found["infrared", "visible", True]
    assert (single.among, single.sightings, len(single.cosines), len(pooled.cosines)) == (10, 6, 12, 6)
    assert_near(single.cosines[0, 0], (vectors[2:12] @ vectors[12]).max())
    assert_near(pooled.cosines[0, 0], (vectors[2:12] @ F.normalize(vectors[12] + vectors[13], dim=0)).max())


def test_a_calibrated_search_says_no_match(cli, model, crops):
    manifest, words = write_manifest(crops), ["search", "index", crops / "infrared", "--modality", "infrared"]
    cli("index", model, crops / "visible", "--modality", "visible", "--output", "index", "--precision", "fp32")
    assert "Add more" in cli("calibrate", "index", manifest, "--rate", 0.001, status=2).err
    assert "between 0 and 1" in cli("calibrate", "index", manifest, "--rate", 10, status=2).err
    assert "no match" not in cli(*words).out
    cli("calibrate", "index", manifest, "--rate", 0.2)
    assert "no match" in cli(*words).out and "no match" not in cli(*words, "--threshold", -1).out
    before = json.loads(cli(*words, "--json").out)[0]["threshold"]
    Index("index").add_vectors(blobs(5000, 9, 24), [f"/site/{row}.jpg" for row in range(5000)], modality="visible")
    grown = cli(*words, "--json")
    assert json.loads(grown.out)[0]["threshold"] > before and "outgrown" in grown.err


def test_answers_calibrate_by_their_random_strangers(cli, model, crops, tmp_path):
    sides = [sorted(crops.glob(f"{side}/*/*.jpg"))[:40] for side in ("infrared", "visible")]
    pairs = [f"{one.relative_to(crops)},{other.relative_to(crops)}" for one, other in zip(*sides, strict=True)]
    words = ["different,random"] * 20 + ["different,chosen", "same,random"] * 10
    rows = [f"{pair},{word}" for pair, word in zip(pairs, words, strict=True)]
    (tmp_path / "answers.csv").write_text("\n".join(["first,second,answer,sample", *rows]))
    cli("index", model, crops / "visible", "--modality", "visible", "--output", "index")
    assert "--root" in cli("calibrate", "index", "answers.csv", status=2).err
    assert "there are 20" in cli("calibrate", "index", "answers.csv", "--root", crops, status=2).err
    cli("calibrate", "index", "answers.csv", "--root", crops, "--rate", 0.2)
    index = Index("index")
    cosines = (index.model.embed(sides[0][:20], modality="ir") * index.model.embed(sides[1][:20], modality="rgb")).sum(
        1
    )
    assert (cosines >= index.search(sides[0][0], modality="infrared")[0]["threshold"]).sum() == 3

    replace(index.model, trained_on=list(map(file_digest, sides[0]))).save(tmp_path / "trained.safetensors")
    cli("index", "trained.safetensors", sides[1][0], "--modality", "visible", "--output", "other")
    for evidence in ("answers.csv", write_manifest(crops, tmp_path / "labelled.csv")):
        assert "trained on" in cli("calibrate", "other", evidence, "--root", crops, status=2).err
