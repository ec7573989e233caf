import csv

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import reidkit
from reidkit import runs
from reidkit.clustering import mutual_links, near_duplicates
from reidkit.evaluation import label_agreement
from reidkit.export import export_onnx
from reidkit.labeling import Constraints
from reidkit.models import DiscriminantHead, resnet18
from reidkit.models.discriminant import cell_masks
from reidkit.testing import check_method
from reidkit_swift import AdaptiveDbscan, method
from reidkit_swift.alignment import move_boxes
from reidkit_swift.closed_form import _choose_neighbourhood
from reidkit_swift.discriminant import Sample
from reidkit_swift.linking import label
from reidkit_swift.reading import make_colour_blind
from reidkit_swift.site import Site
from support import assert_near, load_imagenet, results, same_weights, weights, write_manifest

TINY = ["model.backbone=tiny", "model.weights=none", "model.layers=[1,2]", "model.projection=16", "data.size=[32,16]"]
TINY += ["device=cpu", "precision=fp32", "labeler.k1=6", "labeler.k2=2", "labeler.min_samples=2", "train.report=false"]


@pytest.fixture
def swift(registry, crops, tmp_path):
    def run(name, *words, epochs=0, resume=False):
        options = [*TINY, f"data.root={crops}", f"train.epochs={epochs}", "train.steps=2", *words]
        runs.train("projects/custom/folder.yaml", options, output=tmp_path / name, registry=registry, resume=resume)
        return tmp_path / name

    return run


def test_links_are_the_mutual_best_under_csls_with_margins_from_the_formula():
    first, second = F.normalize(torch.randn(30, 8)), F.normalize(torch.randn(23, 8))
    cosines = first @ second.T
    scores = cosines - (cosines.topk(5, 1).values.mean(1, True) + cosines.topk(5, 0).values.mean(0, True)) / 2

    def margins(rows):
        best = rows.sort(dim=1, descending=True).values
        chance = np.mean([k * float(row[k - 1] - row[k]) for row in best for k in range(2, 8)])
        return (best[:, 0] - best[:, 1]) / chance

    pairs = [(i, j) for i in range(30) for j in range(23) if scores[i].argmax() == j and scores[:, j].argmax() == i]
    links = mutual_links(first, second)
    assert list(zip(links.first.tolist(), links.second.tolist(), strict=True)) == pairs
    assert_near(links.margins, [(margins(scores)[i] + margins(scores.T)[j]) / 2 for i, j in pairs], 1e-4)


@pytest.mark.parametrize("copies", [1, 3, 70])
def test_near_identical_frames_are_one_group_however_many(copies):
    scenes = torch.arange(12).repeat(copies)
    groups = near_duplicates(F.normalize(torch.randn(12, 64)[scenes] + 0.02 * torch.randn(len(scenes), 64)))
    assert groups.equal(scenes)


def test_a_slow_walk_does_not_chain_into_one_group():
    angles = torch.arange(30) * 0.1
    groups = near_duplicates(torch.stack([angles.cos(), angles.sin()], dim=1))
    assert groups.bincount().max() <= 5


def people_in(*cameras):
    """Features and a site, in which each camera sees its own range of people ten times. The last is infrared."""
    people = torch.cat([torch.tensor(each).repeat_interleave(10) for each in cameras])
    places = torch.cat([torch.full((10 * len(each),), number) for number, each in enumerate(cameras)])
    looks = torch.randn(100, 64)[people] + 0.6 * torch.randn(len(cameras), 100, 64)[places, people]
    features = F.normalize(looks + 0.15 * torch.randn(len(people), 64))
    site = Site(features, places == len(cameras) - 1, places, Constraints.none(len(people)))
    return people, label(features, torch.arange(len(people)), site, AdaptiveDbscan(k1=8)).labels, site


def test_a_person_is_one_class_across_cameras_and_modalities():
    people, labels, _ = people_in(range(20), range(20), range(20))
    assert (people[:, None] == people).equal(labels[:, None] == labels)


def test_the_neighbourhood_widens_until_a_persons_pieces_are_one_class():
    # Each person has five poses in each modality, and twelve images of each pose.
    people, infrared = torch.arange(2400) // 60 % 20, torch.arange(2400) >= 1200
    poses = torch.randn(200, 64).repeat_interleave(12, dim=0)
    features = F.normalize(torch.randn(20, 64)[people] + 0.45 * poses + 0.8 * torch.randn(2400, 64))
    site, frames = Site(features, infrared, infrared.long(), Constraints.none(2400)), torch.arange(2400)
    assert label(features, frames, site, AdaptiveDbscan()).labels.max() > 80
    labels = _choose_neighbourhood(features, frames, site, AdaptiveDbscan())[1].labels
    assert label_agreement(people, labels) > 0.95


def test_few_links_are_made_between_people_who_are_in_one_modality():
    _, labels, site = people_in(range(40), range(40, 80))
    # Over half of the 40 are mutual best matches by chance.
    assert labels.min() >= 0 and torch.isin(labels[site.infrared].unique(), labels[~site.infrared]).sum() <= 4


def test_the_grid_and_its_alignment_agree_with_torchs_pooling_and_resampling():
    maps, head = torch.randn(3, 5, 16, 8), DiscriminantHead([5], 4)
    cells = head.cells([maps])
    assert_near(cells, F.adaptive_avg_pool2d(maps, (8, 4)).flatten(2).mT)
    assert_near(cell_masks(8, 4, 5, 3).sum(dim=1), torch.ones(32))
    # A move that stays inside the map, where a reflection and a clamp are the same.
    head.offsets[:] = -(move := torch.tensor([0.05, -0.1, -0.3]))
    moved = move_boxes(cells.mT.unflatten(2, (8, 4)), move.expand(3, 3))
    assert_near(head.align(cells, torch.zeros(3, dtype=torch.bool)), F.normalize(moved.flatten(2).mT, dim=2))


def test_the_scatter_is_the_within_class_covariance_and_half_of_the_gaps():
    values, labels, infrared = torch.randn(12, 3), torch.arange(12) // 4, torch.tensor([0, 0, 1, 1] * 2 + [0] * 4)
    rows, _ = Sample(values, labels, infrared, infrared.bool()).scatter(values)
    within = sum(values[labels == each].T.cov(correction=0) for each in range(3)) / 3
    gaps = [values[start : start + 2].mean(0) - values[start + 2 : start + 4].mean(0) for start in (0, 4)]
    assert_near(rows.T @ rows, within + 0.5 * sum(torch.outer(gap, gap) for gap in gaps) / 2)


def test_a_colour_blind_backbone_sees_an_image_as_its_brightness():
    backbone, images = resnet18(), torch.randn(2, 3, 16, 8)
    grey = (images * torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True).expand_as(images)
    expected = backbone.stem.conv1(grey)
    make_colour_blind(backbone)
    assert_near(backbone.stem.conv1(images), expected)


def test_its_step_can_be_captured(registry):
    check_method("swift", [each for each in TINY if each.startswith(("model.", "labeler."))], registry=registry)


@pytest.mark.parametrize(("after", "kept"), [(2.0, True), (1.02, False), (0.5, False)])
def test_fine_tuning_stays_only_if_the_held_out_classes_gain(swift, monkeypatch, after, kept):
    scores = iter([1.0, after])
    monkeypatch.setattr(method, "held_out_separation", lambda *_: next(scores))
    quick, whole = swift("quick"), swift("whole", epochs=1)
    assert same_weights(quick, whole) != kept and results(whole)["notes"]["fine_tuned"] == kept
    assert kept or (quick / "labels.csv").read_text() == (whole / "labels.csv").read_text()


def test_the_kept_weights_lie_halfway_between_the_start_and_the_last_step(swift, monkeypatch):
    monkeypatch.setattr(method.SWIFT, "_tuning_helped", True)
    start, halfway = weights(swift("start")), weights(swift("halfway", epochs=1))
    monkeypatch.setattr(method, "TUNED_SHARE", 1.0)
    last, name = weights(swift("last", epochs=1)), "backbone.second.0.weight"
    assert not last[name].equal(start[name])
    assert_near(halfway[name], (start[name] + last[name]) / 2, 1e-7)


def test_the_command_says_at_the_start_how_long_it_will_take(cli, crops):
    printed = cli("train", "--config", "projects/swift/quick.yaml", f"data.root={crops}", *TINY)
    assert "SWIFT takes about" in printed.err


def test_a_quick_run_resumes_into_fine_tuning_and_exports(swift, registry, tmp_path):
    swift("run")
    assert "fine_tuned" in results(run := swift("run", epochs=1, resume=True))["notes"]
    assert export_onnx(run, tmp_path / "model.onnx", registry=registry) < 5e-3


def test_identities_change_the_model_only_when_they_are_asked_for(swift, crops):
    manifest = write_manifest(crops)
    first, known = swift("first"), swift("known", "method.constraints.identities=true")
    header, *rows = csv.reader(manifest.read_text().splitlines())
    for number, row in enumerate(rows):
        row[3] = row[3] if row[4] == "test" else str(1 + number % 8)
    manifest.write_text("\n".join(map(",".join, [header, *rows])))
    assert same_weights(first, swift("shuffled")) and not same_weights(first, known)
    assert results(known)["labels"]["infrared/accuracy"] == 1


@pytest.mark.parametrize("words", [[], ["labeler.name=dbscan"], ["method.name=none", "labeler.steps=2"]])
def test_it_trains_on_visible_images_alone(swift, crops, words):
    (crops / "infrared").rename(crops / ".infrared")
    unfitted = ["model.projection=0"] if "method.name=none" in words else []
    assert results(swift("run", *words, *unfitted, epochs=1))["labels"]["visible/clusters"] >= 2


def test_the_closed_form_matches_drawn_people_across_the_modalities(tmp_path):
    load_imagenet(resnet18())
    words = ["data.name=toy", "data.seed=1", "data.size=[64,32]", "evaluation.modes=all", "train.report=false"]
    found = reidkit.train("projects/swift/quick.yaml", words, output=tmp_path / "run")
    assert found["results"][0]["mAP"] > max(0.6, 2 * found["untrained"][0]["mAP"])
    assert found["labels"]["infrared/accuracy"] > 0.7 and found["health"]["verdict"] == "good"
