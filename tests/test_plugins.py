import os
import re
import subprocess
import sys
from importlib.metadata import EntryPoint, entry_points
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import reidkit
from reidkit import UsageError
from reidkit.config.listing import plugins_table
from reidkit.registry import Registry
from support import QUICK, REPOSITORY, log, results

HOOK = "import reidkit\n@reidkit.hookimpl\ndef {name}({argument}):\n    registry.add({kind!r}, 'half', dict)\n"
GOOD = HOOK.format(name="reidkit_register", argument="registry", kind="labeler")


def test_built_in_plugins_load_through_entry_points():
    registry = Registry.discover()
    assert registry.failures == {}
    assert registry.get("labeler", "spcl").plugin.startswith("spcl (reidkit ")
    assert Registry.discover([]).components("labeler") == []


def test_the_docs_labeler_trains_from_a_package_of_its_own(tmp_path, toy_root):
    page = (REPOSITORY / "docs" / "plugins.md").read_text().partition("## A labeler, as a package")[2]
    for language, name in (("toml", "pyproject.toml"), ("python", "my_labeler.py")):
        (tmp_path / name).write_text(re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1])
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", "site", "."]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)

    command = [
        sys.executable,
        "-m",
        "reidkit",
        "train",
        "--config",
        "projects/otla/sysu.yaml",
        "--output",
        "run",
        *QUICK,
    ]
    command += [f"data.root={toy_root}", "model.backbone=resnet18", "labeler.name=mutual", "labeler.threshold=0.1"]
    command += ["labeler.sampler.batch_size=32", "train.epochs=1"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert results(tmp_path / "run")["plugins"]["labeler"] == "mutual (my-labeler 1.0)"
    assert ["loss" in entry for entry in log(tmp_path / "run", "labeler")] == [True, True, False]


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("import no_such_library", "", "No module named 'no_such_library'"),
        ("raise SystemExit('no licence')", "", "no licence"),
        (GOOD + "    1 / 0", "", "ZeroDivisionError"),
        (GOOD.replace("reidkit_register", "reidkit_regsiter"), "", "unknown hook 'reidkit_regsiter'"),
        (GOOD.replace("@reidkit.hookimpl\n", ""), "", "marked with @reidkit.hookimpl"),
        (GOOD.replace("(registry)", "(reg)"), "", "reg"),
        (GOOD.replace("labeler", "labeller"), "", "Did you mean 'labeler'"),
        ("class Plugin: ...", ":Plugin", "must be a module"),
    ],
)
def test_a_broken_plugin_is_named_and_fails_only_what_needs_it(tmp_path, monkeypatch, source, target, cause):
    (tmp_path / "broken.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "broken", raising=False)
    registry = Registry.discover([EntryPoint("shaky", f"broken{target}", "reidkit"), *entry_points(group="reidkit")])
    assert registry.get("labeler", "spcl").name == "spcl"
    with pytest.raises(UsageError, match=f"(?s)no labeler named 'half'.*plugin shaky failed to load.*{cause}"):
        registry.get("labeler", "half")
    assert "The plugin shaky failed to load" in plugins_table(registry, ["labeler"])


def test_a_clash_names_both_plugins_and_fails_only_the_runs_that_use_the_name(registry, train):
    hook = reidkit.hookimpl(lambda registry: registry.add("labeler", "spcl", dict))
    registry.install(SimpleNamespace(reidkit_register=hook), "rival")
    with pytest.raises(UsageError, match=r"registered by both spcl \(reidkit .*\) and rival"):
        train()
    assert results(train("labeler.name=truth"))["setting"] == "semi-supervised"
    assert "and rival" in plugins_table(registry, ["labeler"])


@pytest.mark.parametrize(("epochs", "calls"), [(0, 1), (2, 3)])
def test_a_plain_labeler_sees_unit_rows_and_cameras_and_its_labels_are_renumbered(registry, train, epochs, calls):
    seen = []

    class ByCamera:
        def __call__(self, features, samples):
            seen.append((features.clone(), samples))
            features.zero_()
            return np.where(samples.cameras == 5, -1, 100 * samples.cameras.numpy())

    registry.add("labeler", "by_camera", ByCamera)
    labels = results(train("labeler.name=by_camera", f"labeler.epochs={epochs}"))["labels"]
    assert (labels["visible/clusters"], labels["visible/left_out"], len(seen)) == (3, 16, calls)
    for features, samples in seen:
        torch.testing.assert_close(features.norm(dim=1), torch.ones(64))
        assert (samples._fields, samples.modality) == (("cameras", "modality"), "visible")
    assert torch.equal(seen[0][0], seen[-1][0]) == (epochs == 0)


@pytest.mark.parametrize(
    ("kind", "answer", "message"),
    [
        ("labeler", [0, 1], "must be 64 integers"),
        ("labeler", [0.5] * 64, "fractions"),
        ("labeler", None, "must be integers"),
        ("labeler", [0] * 64, "at least 2 clusters.*gave 1"),
        ("assigner", [8] * 32, "from -1 to 7"),
    ],
)
def test_a_wrong_answer_from_a_plugin_is_explained(registry, train, kind, answer, message):
    registry.add(kind, "wrong", lambda: lambda *args: answer)
    with pytest.raises(UsageError, match=message):
        train("labeler.name=truth", f"{kind}.name=wrong")


def test_assigners_losses_and_augmentations_plug_in_by_name(registry, train):
    used = set()

    class Noted(torch.nn.Module):
        def forward(self, images):
            used.add("augmentation")
            return images

    registry.add("assigner", "mine", lambda: lambda scores: used.add("assigner") or torch.arange(len(scores)) % 8)
    registry.add("loss", "mine", lambda: lambda features, labels: used.add("loss") or features.mean())
    registry.add("augmentation", "mine", Noted)
    train(
        "labeler.name=truth", "assigner.name=mine", "method.metric_loss=mine", "method.infrared_view=[mine,normalize]"
    )
    assert used == {"assigner", "loss", "augmentation"}
