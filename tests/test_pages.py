import shutil

import pytest
import torch
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reidkit.config import load_scoring
from reidkit.data import Dataset, Record
from reidkit.inference import Model
from reidkit.runs.examples import mutual_matches, retrievals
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


def test_a_run_with_ground_truth_writes_its_report(train, visit):
    run = train("labeler.name=truth", "train.report=true", name=MARKUP)
    page, stored = visit(run / "report.html"), results(run)["results"][0]
    assert page.inner_text("h1") == MARKUP
    assert page.locator("h2").all_inner_texts() == ["Results", "Retrievals", "Losses", "Labels", "Clusters", "Settings"]
    assert page.locator("tr").nth(1).inner_text().split()[:3] == ["trained", "all", f"{100 * stored['rank1']:.1f}"]
    assert stored["excluded"] in page.inner_text("body")
    assert page.locator("img.chart").count() == 3 and page.locator("figure.right").count() > 0


def test_the_pages_of_an_unlabelled_set(cli, crops, tmp_path, visit):
    for modality in ("visible", "infrared"):
        for image in list(crops.glob(f"{modality}/*/*")):
            image.rename(image.with_stem(image.stem + MARKUP))
    options = ["--config", "projects/custom/folder.yaml", "data.root=crops", *QUICK, *OWN]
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
    found = retrievals(Model.open(run, scoring.runtime, registry), dataset, scoring.evaluator(dataset)[0])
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
