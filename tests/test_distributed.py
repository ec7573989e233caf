"""Real processes under torchrun, on gloo over loopback."""

import json

import pytest
import torch
from safetensors.torch import load_file

from reidkit import runs
from reidkit.registry import Registry
from reidkit.utils.distributed import World
from support import PAIRS, QUICK, REPOSITORY, SOURCE, TinyBackbone, combination, log, results, torchrun, weights

RECIPES = {"+".join(pair): combination(*pair) for pair in PAIRS}
# In a cluster of two, both images are equally far from the centre, so rounding would choose ASM's hard one.
RECIPES["dbscan+asm"].append("labeler.min_samples=3")
RECIPES["whole groups"] = [*RECIPES["dbscan+asm"], "model.bn_group_size=6"]
RECIPES["shared groups"] = [*combination("dbscan", "pgm"), "model.bn_group_size=8"]
RECIPES["adapted"] = [*combination("spcl", "otla"), *SOURCE, "model.bn_group_size=4", "labeler.neighbours=faiss"]
RESUMED = RECIPES["whole groups"]
RECIPE = "projects/otla/sysu.yaml"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, toy_root):
    """Holds each recipe as run by one process, under alone/, and by two."""
    folder, registry = tmp_path_factory.mktemp("world"), Registry.discover()
    registry.add("backbone", "tiny", TinyBackbone)
    # Adam turns a rounding error in a gradient near zero into a whole step, so the rates are low.
    rates = [f"{stage}.optimizer.lr=1e-5" for stage in ("labeler", "method")]
    shared = [*QUICK, *rates, "model.backbone=tiny", "data.name=toy", "data.scale=tiny", f"data.root={toy_root}"]

    def alone(name, *options, resume=False):
        runs.train(RECIPE, [*shared, *options], output=folder / name, registry=registry, resume=resume)

    def command(name, *options):
        return ["train", "--config", RECIPE, "--output", name, *shared, *options]

    for name, options in RECIPES.items():
        alone(f"alone/{name}", *options)
    alone("one then two", *RESUMED, "train.epochs=1")
    commands = {name: command(name, *options) for name, options in RECIPES.items()}
    commands["one then two"] = command("one then two", *RESUMED, "--resume", "train.report=true")
    commands["two then one"] = command("two then one", *RESUMED, "train.epochs=1")
    commands["taken"] = command("spcl+otla", *RECIPES["spcl+otla"])
    commands["unlike"] = command("unlike", *RESUMED, "seed={rank}")
    (folder / "commands.json").write_text(json.dumps(commands))
    (folder / "printed.txt").write_text(
        torchrun(REPOSITORY / "tests/distributed_worker.py", "commands.json", cwd=folder)
    )
    alone("two then one", *RESUMED, resume=True)
    return folder


def outcomes(folder, name):
    return [json.loads((folder / f"outcomes.{rank}.json").read_text())[name] for rank in (0, 1)]


def assert_alike(first, second):
    for one, other in zip(log(first), log(second), strict=True):
        keys = [key for key in one if key.startswith("loss") or key.endswith(("clusters", "left_out", "r_plq"))]
        assert [other[key] for key in keys] == pytest.approx([one[key] for key in keys], abs=1e-3)
    torch.testing.assert_close(weights(first), weights(second), atol=1e-4, rtol=1e-4)
    # The moments hold the gradients themselves, whose scale Adam would hide.
    for path in first.glob("checkpoints/*"):
        one, other = load_file(path), load_file(second / "checkpoints" / path.name)
        moments = [torch.cat([each[key].flatten() for key in one if key.endswith("exp_avg")]) for each in (one, other)]
        assert (moments[0] - moments[1]).norm() < 0.01 * moments[0].norm()


@pytest.mark.parametrize("name", RECIPES)
def test_two_processes_share_the_work_and_match_one(folder, name):
    first, second = outcomes(folder, name)
    assert first["status"] == second["status"] == 0 and results(folder / name)["processes"] == 2
    assert 0.7 < first["images"] / second["images"] < 1.4
    assert_alike(folder / "alone" / name, folder / name)
    states = sorted(folder.glob(f"{name}.*.0.state"))
    assert len(states) >= 2
    for state in states:
        assert state.read_bytes() == state.with_name(state.name.replace(".0.", ".1.")).read_bytes()


@pytest.mark.parametrize("name", ["dbscan+otla", "adapted"])
def test_a_process_augments_only_the_images_that_it_trains_on(folder, name):
    for outcome in outcomes(folder, name):
        assert outcome["augmented"] == outcome["trained"] > 0


@pytest.mark.parametrize("name", ["one then two", "two then one"])
def test_a_run_resumes_on_another_number_of_processes(folder, name):
    assert_alike(folder / "alone/whole groups", folder / name)


def test_one_process_speaks_and_a_mistake_stops_them_all(folder):
    printed = (folder / "printed.txt").read_text()
    assert printed.count("The run is in spcl+otla") == 1 and (folder / "one then two/report.html").exists()
    for name, message in (("taken", "already holds a run"), ("unlike", "must have the same settings")):
        assert [each["status"] for each in outcomes(folder, name)] == [2, 2] and message in printed


def test_a_process_that_fails_ends_the_job_and_its_error_is_printed(tmp_path, toy_root):
    data = ["model.backbone=tiny", "data.name=toy", "data.scale=tiny", f"data.root={toy_root}"]
    words = ["train", "--config", RECIPE, "--output", "run", *QUICK, *data, *RECIPES["spcl+otla"]]
    # Each of the worker's waits would last 300 s.
    printed = torchrun(REPOSITORY / "tests/failing_worker.py", *words, cwd=tmp_path, status=1, timeout=240)
    assert "RuntimeError: the second process broke" in printed
    # A survivor that ignores SIGTERM is killed only after another 30 s.
    assert "(SIGTERM)" in printed and "(SIGKILL)" not in printed


@pytest.mark.parametrize("count", [0, 2, 100])
def test_shares_cover_every_row_once(count):
    assert [row for rank in range(3) for row in World(rank, 3).share(count)] == list(range(count))
