import json
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import reidkit
from reidkit import UsageError
from reidkit.clustering import approximate, cluster, nearest_neighbours
from reidkit.clustering.streaming import UnitRows
from reidkit.evaluation import label_agreement, rerank
from reidkit.search import ExactSearch, FaissSearch, Index
from reidkit.search.store import Store
from reidkit.utils import arrays
from support import OWN, assert_near, blobs, combination


def overlap(found, wanted):
    return (found[:, :, None] == wanted[:, None]).any(dim=1).float().mean()


@pytest.mark.parametrize("k", [1, 7, 500])
def test_exact_search_is_a_stable_sort(monkeypatch, device, k):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 400)
    vectors, queries = torch.randint(-2, 3, (300, 6)).float(), torch.randint(-2, 3, (9, 6)).float()
    wanted = (queries @ vectors.T).sort(dim=1, descending=True, stable=True)
    scores, rows = ExactSearch(vectors.numpy(), device)(queries, k)
    assert rows.equal(wanted.indices[:, :k]) and scores.equal(wanted.values[:, :k])


@pytest.mark.parametrize(("width", "shift"), [(64, 0), (33, 0), (64, 1)])
def test_faiss_finds_what_exact_search_does_with_exact_scores(device, width, shift):
    points = torch.nn.functional.normalize(blobs(6050, 100, width, noise=2) + shift / width**0.5)
    vectors, queries = points[50:].numpy(), points[:50]
    scores, rows = FaissSearch(vectors, device)(queries, 10)
    assert overlap(rows, ExactSearch(vectors)(queries, 10)[1]) > 0.98
    assert_near(scores, (queries @ points[50:].T).gather(1, rows))


def test_clustering_can_take_its_neighbours_from_faiss(device):
    features = blobs(6000, 200, 32, noise=0.4).to(device)
    features[100:140] = features[100]
    for among in (slice(None), slice(1000, 4000)):
        found, exact = (nearest_neighbours(features, 20, among, backend) for backend in ("faiss", "exact"))
        assert overlap(found.indices, exact.indices) > 0.9
        assert found.indices[among, 0].equal(exact.indices[among, 0])
        assert_near(found.distances, 2 - 2 * (features[found.indices] * features[:, None]).sum(dim=2))
    assert label_agreement(cluster(features, neighbours="faiss"), cluster(features)) > 0.98
    assert cluster(features[:50], neighbours="faiss").equal(cluster(features[:50]))


@pytest.mark.parametrize("columns", [range(60), range(20, 45)])
def test_a_refinement_keeps_the_best_of_the_neighbours_neighbours(monkeypatch, device, columns):
    monkeypatch.setattr(approximate, "FOLLOWED", 3)
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 2000)
    features, rows = torch.randint(2, (60, 16)) / 2 - 0.25, range(10, 50)
    known = columns.start + torch.rand(60, len(columns)).argsort()[:, :5]
    found, similarities = approximate.refine(UnitRows(features, device), known.to(device), rows, columns)
    products = (features @ features.T).fill_diagonal_(torch.inf)
    for row, own in zip(rows, found.tolist(), strict=True):
        tried = {*known[row].tolist(), *known[known[row, :3], :3].flatten().tolist(), *({row} & set(columns))}
        assert own == sorted(tried, key=lambda other: (-products[row, other], other))[:5]
    assert similarities.cpu().equal(products[10:50].gather(1, found.cpu()))


def test_refining_finds_neighbours_beyond_the_cells_that_were_searched(monkeypatch):
    features, recalls = blobs(3000, 50, 32, noise=1), []
    monkeypatch.setattr(approximate, "PROBES", 2)
    for followed in (0, approximate.FOLLOWED):
        monkeypatch.setattr(approximate, "FOLLOWED", followed)
        found, exact = (nearest_neighbours(features, 30, backend=each).indices for each in ("faiss", "exact"))
        recalls.append(overlap(found, exact))
    assert recalls[1] > recalls[0]


@pytest.mark.parametrize("pair", [("spcl", "otla"), ("hcd", "otla"), ("mmt", "otla"), ("dbscan", "bmil")], ids="+".join)
def test_every_labeler_can_ask_for_faiss(train, monkeypatch, pair):
    monkeypatch.setattr("reidkit.clustering.neighbours._exact", None)
    further = ["method.clustering.neighbours=faiss"] if "bmil" in pair else []
    assert train(*combination(*pair), "labeler.neighbours=faiss", *further, "train.epochs=1").is_dir()


def test_embed_index_and_search_agree_with_the_model(cli, own_run, crops, tmp_path):
    cli("embed", own_run, crops / "visible", "--modality", "visible", "--output", "gallery.npz")
    cli("index", own_run, crops / "visible", "--modality", "visible", "--output", "index")
    queries, stored = sorted(crops.glob("infrared/cam3/*"))[:3], np.load(tmp_path / "gallery.npz")
    vectors = reidkit.load(own_run).embed(queries, modality="infrared")
    assert vectors.equal(reidkit.load(own_run).embed(list(map(Image.open, queries)), modality="infrared"))
    shutil.rmtree(own_run)

    def search(*options):
        return json.loads(
            cli("search", "index", queries[0], "--modality", "infrared", *queries[1:], "--json", *options).out
        )

    cosines, answers = vectors.numpy() @ stored["embeddings"].T, search("--top", 4)
    assert [answer["query"] for answer in answers] == list(map(str, queries))
    for answer, row in zip(answers, cosines, strict=True):
        assert [match["path"] for match in answer["matches"]] == stored["paths"][np.argsort(-row)[:4]].tolist()
        assert_near([match["score"] for match in answer["matches"]], np.sort(row)[:-5:-1].copy())
    between = sum(match["score"] for match in answers[0]["matches"][1:3]) / 2
    assert search("--threshold", between)[0]["matches"] == answers[0]["matches"][:2]
    assert "no match" in cli("search", "index", queries[0], "--modality", "infrared", "--threshold", 1).out
    distances = rerank(vectors[:1].numpy(), stored["embeddings"])[0]
    assert_near([match["score"] for match in search("--rerank")[0]["matches"]], 1 - np.sort(distances)[:10], 1e-4)


def test_an_index_grows_follows_changed_files_and_refuses_another_model(cli, own_run, train, crops, tmp_path):
    index = Index(tmp_path / "index", own_run)
    assert [index.add(crops / part, modality="visible") for part in ("visible/cam1", "visible", "visible")] == [
        20,
        60,
        0,
    ]
    changed, model = next(crops.glob("visible/cam1/*")), next(crops.glob("visible/cam2/*"))
    before = shutil.copy(changed, tmp_path)
    shutil.copy(model, changed)
    assert index.add(crops / "visible", modality="visible") == 1 and len(Index(tmp_path / "index")) == 80
    old, new = (answer["matches"] for answer in index.search([before, model], modality="visible", top=100))
    assert len({match["path"] for match in old}) == len(old) == 80 and old[0]["score"] < 0.9999
    assert {match["path"] for match in new[:2]} == {str(changed), str(model)}

    other = train(*OWN, "seed=1", "train.epochs=0", name="other")
    assert "another model" in cli("index", other, crops, "--modality", "visible", "--output", "index", status=2).err
    shutil.copy(other / "model.safetensors", tmp_path / "index")
    assert "not the model that made" in cli("search", "index", model, "--modality", "visible", status=2).err


def test_an_interrupted_addition_leaves_the_index_as_it_was(registry, own_run, tmp_path, monkeypatch):
    index, vectors = Index(tmp_path / "index", own_run, registry=registry), blobs(30, 30, 24)
    index.add_vectors(vectors[:10], list("abcdefghij"), modality="visible")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        index.add_vectors(vectors[10:25], list(map(str, range(15))), modality="visible")
    index.add_vectors(vectors[25:], list("vwxyz"), modality="visible")
    found = index.search_vectors(torch.cat([vectors[:10], vectors[25:]]), top=1)
    assert "".join(matches[0]["path"] for matches in found) == "abcdefghijvwxyz"
    with Store(tmp_path / "index").writing(), pytest.raises(UsageError, match="Another process"):
        index.use("exact")


def test_a_faiss_index_is_stored_and_grows(registry, own_run, tmp_path):
    index, vectors, codes = (
        Index(tmp_path / "i", own_run, registry=registry),
        blobs(7000, 99, 24),
        tmp_path / "i/codes.faiss",
    )
    index.use("faiss")
    stages = []
    for start, stop in ((0, 100), (100, 5000), (5000, 7000)):
        index.add_vectors(vectors[start:stop], list(map(str, range(start, stop))), modality="visible")
        stages.append(codes.exists() and codes.read_bytes())
    assert not stages[0] and len(stages[2]) > len(stages[1])
    for stored in stages[1:]:  # The first is what a kill before the codes were written would leave.
        codes.write_bytes(stored)
        found = Index(tmp_path / "i").search_vectors(vectors[::500], top=1)
        assert [matches[0]["path"] for matches in found] == list(map(str, range(0, 7000, 500)))
    codes.write_bytes(stages[2][:999])
    with pytest.raises(UsageError, match=r"codes\.faiss is damaged"):
        Index(tmp_path / "i").search_vectors(vectors[:1])


def test_mistakes_name_their_cause_and_harm_nothing(cli, own_run, crops, tmp_path, monkeypatch):
    image, side = next(crops.glob("visible/cam1/*")), ["--modality", "visible"]
    cli("index", own_run, image, *side, "--output", "index")
    (crops / "visible/broken.jpg").write_bytes(b"no image")
    monkeypatch.setitem(sys.modules, "faiss", None)
    for arguments, message in [
        (["embed", own_run, image, *side, "--output", image], "ends in .npz"),
        (["embed", own_run, "nowhere", *side, "--output", "a.npz"], "nowhere: no such file or folder"),
        (["embed", "nowhere", image, *side, "--output", "a.npz"], "no such file or run folder"),
        (["embed", own_run, crops / "visible", *side, "--output", "a.npz"], "broken.jpg"),
        (["index", own_run, image, *side, "--output", crops], "is not an index"),
        (["index", own_run, image, *side, "--output", "index", "--backend", "faiss"], "faiss-cpu"),
        (["search", own_run, image, *side], "is not an index"),
        (["search", "index", image, *side, "--top", 0], "at least 1"),
        (["search", "index", image, *side, "--threshold", 70], "from -1 to 1"),
        (["search", "index", image, *side, "--page", image], "ends in .html"),
        (["export", own_run, "--output", own_run / "model.safetensors"], "ends in .onnx"),
    ]:
        assert message in cli(*arguments, status=2).err
    assert {path.name for path in tmp_path.iterdir()} == {"crops", "run", "index"}
    assert "Added 79 " in cli("index", own_run, crops / "visible", *side, "--output", "index", "--skip-unreadable").out
