import json
import random

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

import references
from reidkit import UsageError
from reidkit.data import Dataset, Record
from reidkit.data.datasets.llcm import LLCM
from reidkit.data.datasets.sysu import SysuMM01
from reidkit.evaluation import Search, evaluate, label_agreement, label_quality
from reidkit.evaluation.protocols import LlcmEvaluator, SysuEvaluator
from reidkit.utils import arrays
from support import GOLDEN, assert_near, golden, restricted


@pytest.mark.parametrize("protocol", ["sysu", "regdb", "llcm", "market"])
def test_metrics_match_the_published_code(protocol, device):
    data = golden(f"eval_{protocol}")
    for case in data["cases"]:
        values = {key.removeprefix(f"{case}."): value for key, value in data.items()}
        tags = {
            f"{role}_{name}": values[f"{role[0]}_{key}"]
            for role in ("query", "gallery")
            for name, key in (("ids", "pids"), ("cameras", "cams"))
        }
        from_features = evaluate(values["q_feats"].to(device), values["g_feats"], **tags, protocol=protocol)
        from_distance = evaluate(distance=values["dist"].numpy(), **tags, protocol=protocol)
        for scores in (from_features, from_distance):
            assert_near(scores.cmc, values["cmc"], 1e-6)
            assert_near([scores.mAP, scores.mINP], [values["mAP"], values["mINP"]], 1e-6)
            assert (scores.queries, scores.skipped) == (values["q_valid"].sum(), (~values["q_valid"]).sum())


@pytest.mark.parametrize("protocol", ["sysu", "regdb", "llcm", "market"])
@pytest.mark.parametrize("size", [4, 60])
def test_metrics_match_a_per_query_loop_with_ties(protocol, size, monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 16 * size)
    distance = torch.randint(5, (40, size)).float()
    tags = {
        "query_ids": torch.randint(6, (40,)),
        "gallery_ids": torch.randint(-1, 6, (size,)),
        "query_cameras": torch.randint(1, 4, (40,)),
        "gallery_cameras": torch.randint(1, 4, (size,)),
    }
    ranks, precisions, penalties = references.retrieval(distance, **tags, protocol=protocol).T
    scores = evaluate(distance=distance, **tags, protocol=protocol)
    assert_near(scores.cmc, [(ranks <= rank).mean() for rank in range(1, 21)], 1e-12)
    assert_near([scores.mAP, scores.mINP], [precisions.mean(), penalties.mean()], 1e-12)


@pytest.mark.parametrize("protocol", ["sysu", "regdb", "llcm", "market"])
def test_trials_that_share_images_score_as_they_do_alone(protocol, monkeypatch, device):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 200)
    features, rng = torch.randn(70, 8, dtype=torch.float64), random.Random(0)
    records = [Record(str(row), rng.randrange(6), rng.randint(1, 3), "visible") for row in range(70)]
    queries, galleries = records[:40], [rng.choices(records[40:], k=size) for size in (5, 20, 20)]

    def features_of(chosen):
        return torch.nn.functional.normalize(features[[int(record.path) for record in chosen]])

    def alone(gallery):
        tags = {
            f"{role}_{name}": torch.tensor([getattr(record, key) for record in chosen])
            for role, chosen in (("query", queries), ("gallery", gallery))
            for name, key in (("ids", "identity"), ("cameras", "camera"))
        }
        distance = -(features_of(queries)[:, None] * features_of(gallery)).sum(dim=2)
        ranks, precisions, penalties = references.retrieval(distance, **tags, protocol=protocol).T
        return (ranks == 1).mean(), (ranks <= 5).mean(), precisions.mean(), penalties.mean()

    result = Search("mode", protocol, queries, galleries).score(lambda chosen: features_of(chosen).to(device))
    wanted = np.mean(list(map(alone, galleries)), axis=0)
    assert_near([result[key] for key in ("rank1", "rank5", "mAP", "mINP")], wanted, 1e-12)


def test_sysu_counts_people_and_drops_the_same_room():
    scores = evaluate(
        distance=np.arange(7.0)[None],
        query_ids=[7],
        query_cameras=[3],
        gallery_ids=[7, 4, 4, 9, 7, 9, 7],
        gallery_cameras=[2, 1, 5, 2, 4, 1, 1],
        protocol="sysu",
    )
    assert scores.cmc[:3].tolist() == [0, 1, 1]
    assert (scores.mAP, scores.mINP) == pytest.approx((11 / 30, 2 / 5))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gallery_cameras": [2]}, "No query has a match.*camera 2"),
        ({"gallery_cameras": None}, "needs query_cameras and gallery_cameras"),
        ({"gallery_ids": [1, 2]}, "gallery_ids must be 1 integers"),
        ({"gallery_ids": ["ann"]}, "must be all integers or all text"),
        ({"protocol": "SYSU-MM01"}, "Did you mean 'sysu'"),
        ({"distance": np.zeros((1, 1))}, "either"),
        ({"gallery": np.ones((1, 3))}, "2 columns and gallery has 3"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    good = {"query": np.ones((1, 2)), "gallery": np.ones((1, 2)), "query_ids": [1], "gallery_ids": [1]}
    with pytest.raises(UsageError, match=message):
        evaluate(**{**good, "query_cameras": [3], "gallery_cameras": [1], "protocol": "sysu", **changes})


@pytest.mark.parametrize(
    ("kind", "reader", "evaluator", "modes"),
    [
        ("sysu", SysuMM01, SysuEvaluator, {"all": "all", "indoor": "indoor"}),
        ("llcm", LLCM, LlcmEvaluator, {"infrared_to_visible": "nir_to_vis", "visible_to_infrared": "vis_to_nir"}),
    ],
)
def test_community_galleries_and_scores_match_the_published_code(tmp_path, kind, reader, evaluator, modes):
    listing, data = json.loads((GOLDEN / f"{kind}_gallery.json").read_text()), golden(f"eval_{kind}")
    empty = [*listing["files"], "idx/train_vis.txt", "idx/train_nir.txt"]
    for name, text in (dict.fromkeys(empty, "") | listing["index_files"]).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    rows, state = {name: row for row, name in enumerate(listing["files"])}, random.getstate()

    searches = evaluator()(reader(tmp_path).read())
    assert [search.mode for search in searches] == list(modes)
    for search, mode in zip(searches, modes.values(), strict=True):
        queries = listing["query"] if kind == "sysu" else listing["query"][mode]
        assert [record.path for record in search.queries] == queries
        assert [[record.path for record in gallery] for gallery in search.galleries] == listing["gallery"][mode]
        result = search.score(lambda records: data["listing.feats"][[rows[record.path] for record in records]])
        for key in ("cmc", "mAP", "mINP"):
            assert_near(result[key], data[f"listing.{mode}.{key}"].mean(dim=0), 1e-6)
    assert random.getstate() == state


@pytest.fixture
def real_split(tmp_path):
    data = np.load(restricted("golden/eval_sysu_full.npz"))
    rows = {
        Record(f"cam{c}/{p:04d}/{n:04d}.jpg", p, c, "infrared" if c in (3, 6) else "visible"): row
        for row, (c, p, n) in enumerate(zip(*(data[key].tolist() for key in ("cams", "pids", "numbers")), strict=True))
    }
    query, gallery = ([record for record in rows if record.modality == each] for each in ("infrared", "visible"))
    return data, rows, Dataset(tmp_path, [], query, gallery)


@pytest.mark.parametrize(("gallery", "shots"), [("community", 1), ("official", 1), ("official", 10)])
def test_the_real_split_matches_its_authors_code(real_split, gallery, shots):
    data, rows, dataset = real_split
    permutations = restricted("sysu-official/rand_perm_cam.mat") if gallery == "official" else None
    features = torch.from_numpy(data["feats"]).double()
    searches = SysuEvaluator(shots=(shots,), gallery=gallery, permutations=permutations)(dataset)
    for mode, search in zip(("all", "indoor"), searches, strict=True):
        run = f"{gallery}.{mode}_{'single' if shots == 1 else 'multi'}"
        assert [[rows[record] for record in drawn] for drawn in search.galleries] == data[f"{run}.gallery"].tolist()
        result = search.score(lambda records: features[[rows[record] for record in records]])
        for key in ("cmc", "mAP", "mINP"):
            assert_near(result[key], data[f"{run}.{key}"].mean(axis=0), 1e-6)


def test_official_galleries_refuse_an_incomplete_copy(real_split):
    _, _, dataset = real_split
    evaluator = SysuEvaluator(gallery="official", permutations=restricted("sysu-official/rand_perm_cam.mat"))
    with pytest.raises(UsageError, match=r"holds \d+ images, and rand_perm_cam.mat expects"):
        evaluator(Dataset(dataset.root, [], dataset.query, dataset.gallery[1:]))


def test_label_quality_gives_the_worked_example():
    truth = [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
    for last in (-1, 9):
        quality = label_quality(truth, np.array([0, 0, 0, 1, 1, 1, 1, -1, 2, 2, 1, last]))
        assert quality == pytest.approx((0.7556, 0.8, 0.8333, 0.75, 0.4861), abs=5e-5)
    assert label_quality(truth, truth[::-1]).r_plq < label_quality(truth[:-1], truth[:-1]).r_plq == 1
    assert label_quality(truth, [-1] * 12).r_plq == 0


@pytest.mark.parametrize(("count", "groups"), [(1, 1), (9, 1), (9, 50), (200, 7)])
def test_label_agreement_is_the_adjusted_rand_index(count, groups):
    first = torch.randint(-1, groups, (count,))
    second = first.where(torch.rand(count) < 0.7, torch.randint(-1, groups, (count,)))
    alone = [each.where(each >= 0, groups + torch.arange(count)) for each in (first, second)]
    assert label_agreement(first, second) == pytest.approx(adjusted_rand_score(*alone))
