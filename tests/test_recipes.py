"""Every shipped recipe with its real network, weights and options. Only the data, image size and length change.

A recipe that repeats a sibling's ResNet-50 for another data set takes ResNet-18, which keeps CI within its time.
This tier takes minutes, so `make test` leaves it to `make test-recipes`. It never skips.
"""

import math
import shutil

import numpy as np
import pytest
from PIL import Image

from reidkit import runs
from reidkit.config import load_experiment
from reidkit.registry import Registry
from reidkit.search import Index
from support import REPOSITORY, log, results, torchrun

PROJECTS = REPOSITORY / "projects"
FOUND = (path.relative_to(PROJECTS) for path in PROJECTS.rglob("*.yaml"))
RECIPES = sorted(path.as_posix() for path in FOUND if "tables" not in path.parts)
DISTRIBUTED = ["otla/sysu.yaml", "asm/sysu.yaml", "bmil/sysu.yaml", "swift/toy.yaml"]
SIBLINGS = ("regdb.yaml", "llcm.yaml", "msmt17.yaml", "large.yaml")
BURST = 6


def write_tree(root, seed):
    """SYSU-MM01's layout. A person is a pattern, seen in bursts of like frames, often enough for the papers' k1."""
    rng = np.random.default_rng(seed)
    (root / "exp").mkdir()
    for split, people in (("train", "1,2"), ("val", "3"), ("test", "4,5")):
        (root / "exp" / f"{split}_id.txt").write_text(people)
    for person in range(1, 6):
        pattern = rng.uniform(0, 255, (4, 2, 3)).repeat(8, axis=0).repeat(8, axis=1)
        for camera in range(1, 7):
            infrared, folder = camera in (3, 6), root / f"cam{camera}" / f"{person:04d}"
            folder.mkdir(parents=True)
            bursts = rng.normal(pattern, 12, (3 if infrared else 2, *pattern.shape)).repeat(BURST, axis=0)
            for number, frame in enumerate(rng.normal(bursts, 2)[: None if person < 4 else 2], start=1):
                image = Image.fromarray(frame.clip(0, 255).astype(np.uint8))
                image.convert("L" if infrared else "RGB").save(folder / f"{number:04d}.jpg", quality=95)
    return root


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    return [write_tree(tmp_path_factory.mktemp("tree"), seed) for seed in (0, 1)]


@pytest.fixture
def run(tmp_path):
    """A ResNet-50's checkpoints are too large to leave behind."""
    yield tmp_path / "run"
    shutil.rmtree(tmp_path / "run", ignore_errors=True)


def shortened(recipe, trees):
    """The overrides that put a recipe on the generated trees, for one step in each stage."""
    words = ["data.name=sysu", f"data.root={trees[0]}", "data.size=[16,16]"]
    words += ["model.backbone=resnet18"] * recipe.endswith(SIBLINGS)
    if "source:" in (PROJECTS / recipe).read_text():
        words += ["source.name=sysu", f"source.root={trees[1]}"]
    config = load_experiment(PROJECTS / recipe, words, Registry.discover()).config
    stages = {
        "labeler": config.labeler,
        "labeler.pretraining": config.labeler.get("pretraining"),
        "train": config.train,
    }
    trained = [name for name, stage in stages.items() if stage and stage.get("epochs")]
    return [*words, *(f"{name}.{length}=1" for name in trained for length in ("epochs", "steps"))]


def assert_trained(run):
    assert all(math.isfinite(entry["loss"]) for entry in log(run) if "epoch" in entry)
    assert 0 < results(run)["results"][0]["mAP"] <= 1


def test_the_recipes_are_found():
    assert set(DISTRIBUTED) < set(RECIPES)


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe not in DISTRIBUTED])
def test_a_recipe_runs_as_shipped(recipe, trees, run):
    runs.train(PROJECTS / recipe, shortened(recipe, trees), output=run)
    assert_trained(run)


@pytest.mark.parametrize("recipe", DISTRIBUTED)
def test_a_recipe_goes_from_two_processes_to_an_index_and_an_export(recipe, trees, run, cli):
    words = ["--config", PROJECTS / recipe, "--output", run, *shortened(recipe, trees), "device=cpu"]
    torchrun("-m", "reidkit", "train", *words, cwd=run.parent)
    assert results(run)["processes"] == 2
    before = log(run, "train")[0]

    cli("train", *words, "train.epochs=2", "--resume")
    assert log(run, "train")[0] == before and log(run, "train")[1]["epoch"] == 1
    assert_trained(run)
    assert runs.evaluate_run(run, ["device=cpu"])["results"][0]["mAP"] == results(run)["results"][0]["mAP"]

    cli("index", run, trees[0] / "cam1" / "0001", "--modality", "visible", "--output", run / "gallery")
    assert len(Index(run / "gallery")) == 2 * BURST
    # Exporting fails unless ONNX Runtime agrees with torch.
    cli("export", run, "--output", run / "model.onnx")
    assert (run / "model.onnx").stat().st_size > 0.9 * (run / "model.safetensors").stat().st_size
