import csv
import shutil
from functools import partial

import pytest
import torch
from PIL import Image, ImageOps
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reidkit.config import load_scoring
from reidkit.data import Dataset, Record
from reidkit.data.folder import Folder
from reidkit.inference import Model
from reidkit.labeling import ConstraintOptions
from reidkit.reports.review import Question, write_review_page
from reidkit.runs.examples import embed_records, mutual_matches, retrievals
from support import OWN, QUICK, log, results

MARKUP = "<img src=x onerror=alert(1)>\"'&{{7}}"


@pytest.fixture(scope="module")
def visit():
    """Opens a page in a real browser, and checks that it is whole, quiet and self-contained."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def visit(path):
            page, events = browser.new_page(offline=True), []
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda each: events.append(each))
            page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
            page.goto(path.as_uri())
            assert events == [path.as_uri()]
            assert page.evaluate("[...document.images].every(image => image.complete && image.naturalWidth > 0)")
            assert page.evaluate("document.documentElement.scrollWidth <= window.innerWidth")
            return page

        yield visit
        browser.close()


def test_a_run_with_ground_truth_writes_its_report(train, visit, monkeypatch):
    monkeypatch.setattr(Model, "embed", lambda *_, **__: pytest.fail("The test images were embedded a second time."))
    run = train("labeler.name=truth", "train.report=true", name=MARKUP)
    page, stored = visit(run / "report.html"), results(run)["results"][0]
    assert page.inner_text("h1") == MARKUP
    headings = [
        "Results",
        "Retrievals",
        "Losses",
        "Labels",
        "Clusters",
        "The method\N{RIGHT SINGLE QUOTATION MARK}s notes",
    ]
    assert page.locator("h2").all_inner_texts() == [*headings, "Settings"]
    row = page.locator("h2 + div tr").nth(1)
    assert row.inner_text().split()[:3] == ["trained", "all", f"{100 * stored['rank1']:.1f}"]
    assert stored["excluded"] in page.inner_text("body")
    assert f"{stored['open_set']['0.1']:.1%} of searches at 10% false alarms" in page.inner_text("body")
    assert page.locator("img.chart").count() == 3 and page.locator("figure.right").count() > 0


def test_the_pages_of_an_unlabelled_set(cli, crops, tmp_path, visit):
    for modality in ("visible", "infrared"):
        for image in list(crops.glob(f"{modality}/*/*")):
            image.rename(image.with_stem(image.stem + MARKUP))
    options = ["--config", "projects/custom/bmil.yaml", "data.root=crops", *QUICK, *OWN]
    cli("label", *options, "--eps", "0.5", "--output", "preview")
    assert MARKUP in visit(tmp_path / "preview/eps-0.5.html").locator("figure").first.get_attribute("title")

    cli("train", *options, "--output", "run")
    cli("report", "run")
    text = visit(tmp_path / "run/report.html").inner_text("body")
    assert "accuracy is not known" in text and "Mutual matches" in text and "Rank-1" not in text

    cli("index", "run", "crops/visible", "--modality", "visible", "--output", "index")
    for image in crops.glob("visible/cam1/*"):
        image.unlink()
    cli("search", "index", "crops/infrared/cam3", "--modality", "infrared", "--top", 80, "--page", "found.html")
    page = visit(tmp_path / "found.html")
    assert (page.locator("figure").count(), page.locator(".gone").count()) == (20 * 81, 20 * 20)
    assert page.inner_text(".caption").endswith(f"{MARKUP}.jpg")

    crops.rename(tmp_path / "moved")
    assert "--no-pictures" in cli("report", "run", status=2).err
    cli("report", "run", "--no-pictures", "--output", "shared.html")
    assert visit(tmp_path / "shared.html").locator("figure").count() == 0
    (tmp_path / "run/results.json").unlink()
    cli("report", "run")
    assert "has not finished" in visit(tmp_path / "run/report.html").inner_text("body")


def test_the_retrievals_shown_are_those_that_were_scored(train, registry):
    run = train("labeler.name=truth", "evaluation.name=regdb")
    scoring = load_scoring(run / "config.yaml", ["precision=fp32"], registry)
    dataset = scoring.read_data()
    features_of = partial(embed_records, Model.open(run, scoring.runtime, registry), dataset)
    found = retrievals(scoring.evaluator(dataset)[0], features_of)
    shares = [sum(each.rank <= rank for each in found) / len(found) for rank in range(1, 21)]
    assert shares == pytest.approx(results(run)["results"][0]["cmc"])


def test_a_match_is_mutual_only_if_each_cluster_chooses_the_other(tmp_path):
    class Angles:
        encoder = type("Encoder", (), {"width": 2})

        def embed(self, paths, modality):
            angles = torch.tensor([float(path.name) for path in paths])
            return torch.stack([angles.cos(), angles.sin()], dim=1)

    modalities = {"visible": ("0.0", "0.3", "2.0"), "infrared": ("0.1", "2.5", "3.0", "4.0")}
    dataset = Dataset(
        tmp_path, [Record(name, -1, 1, each) for each, names in modalities.items() for name in names], [], []
    )
    pairs, possible = mutual_matches(
        Angles(), dataset, {each: torch.arange(len(modalities[each])) for each in modalities}
    )
    assert [(pair.visible[0].path, pair.infrared[0].path) for pair in pairs] == [("0.0", "0.1"), ("2.0", "2.5")]
    assert possible == 3


def test_tensorboard_has_each_epoch_once_after_resuming(train):
    train("labeler.name=truth", "train.tensorboard=true", "train.epochs=2")
    run = train("labeler.name=truth", "train.tensorboard=true", resume=True)
    points = EventAccumulator(str(run / "tensorboard/train")).Reload().Scalars("loss")
    assert [point.step for point in points] == [0, 1, 2]
    assert [point.value for point in points] == pytest.approx([entry["loss"] for entry in log(run)[:-1]])


def press(page, keys, saved):
    """Press the keys, save the answers, and return their rows."""
    for key in keys:
        page.keyboard.press(key)
    with page.expect_download() as download:
        page.keyboard.press("w")
    download.value.save_as(saved)
    return list(csv.DictReader(saved.read_text(encoding="utf-8-sig").splitlines()))


def test_a_review_is_answered_with_the_keyboard_and_gives_an_estimate(cli, own_run, crops, tmp_path, visit):
    cli("review", own_run, "--random", 6, "--chosen", 2)
    page = visit(own_run / "review.html")
    press(page, "sdsud", saved := tmp_path / "answers.csv")
    page.reload()
    assert page.inner_text("#status") == "Pair 4 of 8" and page.locator("img:visible").count() == 2
    rows = press(page, "snsss", saved)
    assert "All 8 pairs" in page.inner_text("#status")
    assert [row["answer"] for row in rows] == ["same", "different", "different", "same", "", "same", "same", "same"]
    assert [row["sample"] for row in rows] == ["random", "chosen"] * 2 + ["random"] * 4
    assert all(row["first"].split("/")[0] != row["second"].split("/")[0] for row in rows)
    assert len(ConstraintOptions(pairs=saved).read(Folder(crops).read()).different) == 2
    saved.write_bytes(saved.read_bytes().replace(b'"same"', b"Junk", 1))
    printed = cli("review", own_run, "--answers", saved).out
    assert "about 75.0%" in printed and "1 not sure" in printed and "These are training images" in printed

    saved.write_bytes(saved.read_bytes().replace(b"model-", b"model-0"))
    assert "another model" in cli("review", own_run, "--answers", saved, status=2).err
    for path in crops.glob("*/*/*"):
        ImageOps.mirror(Image.open(path)).save(path)
    cli("review", own_run, "--random", 3, "--output", "other.html")
    assert [row["sample"] for row in press(visit(tmp_path / "other.html"), "ssss", saved)] == ["random"] * 3
    assert "did not train on" in cli("review", own_run, "--answers", saved).out
    shutil.rmtree(crops / "infrared")
    assert "two modalities" in cli("review", own_run, status=2).err


def test_names_stay_text_and_junk_replaces_an_answer_of_same(tmp_path, visit):
    names = [f"={MARKUP},é.png", "-b;.png", "c.png", "d.png", "e.png"]
    for name in names:
        Image.new("RGB", (8, 16)).save(tmp_path / name)
    questions = [Question(names[one], names[other], "random") for one, other in ((0, 1), (1, 0), (2, 1), (3, 4))]
    write_review_page(tmp_path / "page.html", MARKUP, tmp_path, questions, {})
    page, saved = visit(tmp_path / "page.html"), tmp_path / "answers.csv"
    assert page.locator("figure").first.get_attribute("title") == names[0]
    assert [row["answer"] for row in press(page, "s", saved)] == ["same", "same"]
    rows = press(page, "kk", saved)
    assert [row["answer"] for row in rows] == ["different", "junk", "different", "different", "junk"]
    assert rows[0]["first"] == f"./{names[0]}"
    dataset = Dataset(tmp_path, [Record(name, -1, 1, "visible") for name in names], [], [])
    assert ConstraintOptions(pairs=saved).read(dataset).junk.tolist() == [False, True, False, False, True]

    text = (tmp_path / "page.html").read_text(encoding="utf-8")
    (tmp_path / "page.html").write_text(text.replace("<script>", "<script> "), encoding="utf-8")
    page.reload()
    assert "blocked" in page.inner_text("#status")
