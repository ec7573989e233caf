import os
import random
import subprocess
import sys
from types import ModuleType

import pytest
import torch

import reidkit
import reidkit_asm
import reidkit_otla
from reidkit.labeling import Dbscan
from reidkit.testing import check_assigner, check_labeler, check_plugin


def test_new_plugins_install_and_pass_their_own_tests(cli, tmp_path):
    cli("new-plugin", "My-Idea")
    cli("new-plugin", "reidkit_idea2", "--kind", "assigner", "--output", "second")
    cli("new-plugin", "third", "--kind", "loss")
    cli("new-plugin", "fourth", "--kind", "method")
    install = ["install", "-q", "--no-build-isolation", "--no-index", "--target", "site", "./My-Idea", "./second"]
    install += ["./third", "./fourth"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    code = (
        "import pytest, reidkit.cli; reidkit.cli.main(['plugins']);"
        "raise SystemExit(pytest.main(['-q', 'My-Idea/tests', 'second/tests', 'third/tests', 'fourth/tests']))"
    )
    environment = os.environ | {"PYTHONPATH": "site"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert done.returncode == 0 and "8 passed" in done.stdout, done.stdout
    assert "my_idea (reidkit-my-idea 0.1.0)" in done.stdout and "- margin: 0.0" in done.stdout


@pytest.mark.parametrize(
    ("name", "message"),
    [("../x", "a letter"), ("reidkit-2d", "a letter"), ("spcl", "taken"), ("otla", "taken"), ("a", "exists")],
)
def test_a_name_that_would_not_work_is_refused(cli, tmp_path, name, message):
    (tmp_path / "a").mkdir()
    assert message in cli("new-plugin", name, status=2).err


def test_the_built_in_components_keep_the_contracts():
    check_labeler(Dbscan)
    for assigner in (reidkit_otla.OptimalTransport, reidkit_asm.ProgressiveMatching, reidkit_asm.AugmentedMatching):
        check_assigner(assigner)
    check_plugin(reidkit_asm)


@pytest.mark.parametrize(
    ("check", "component", "message"),
    [
        (check_labeler, lambda features, samples: [0], "must be 256 integers"),
        (check_labeler, lambda features, samples: features[:, 0], "fractions"),
        (check_labeler, lambda features, samples: [-1] * len(features), "fewer than the 2"),
        (check_labeler, lambda features, samples: samples.cameras, "mixes them"),
        (check_labeler, lambda features, samples: (features @ features[:8].T).topk(3).indices[:, 0], "two images"),
        (
            check_labeler,
            lambda features, samples: random.SystemRandom().choices(range(9), k=len(features)),
            "two answers",
        ),
        (check_assigner, lambda scores: scores.argmin(dim=1), "obvious match"),
        (check_assigner, lambda scores: scores.argmax(dim=0).argsort(), "more items"),
        (check_assigner, lambda scores: scores.mul_(2).argmax(dim=1), "changes its scores"),
        (check_assigner, lambda scores: torch.full((len(scores),), 99), "from -1 to 7"),
    ],
)
def test_the_checks_catch_a_broken_component(check, component, message):
    with pytest.raises(AssertionError, match=message):
        check(lambda: component)


class Clashing:
    def __init__(self, epochs: int = 3): ...


@pytest.mark.parametrize(("name", "message"), [("dbscan", "already registered"), ("mine", "already has that key")])
def test_a_plugin_that_no_config_could_use_is_caught(name, message):
    module = ModuleType("mine")
    module.reidkit_register = reidkit.hookimpl(lambda registry: registry.add("labeler", name, Clashing))
    with pytest.raises(AssertionError, match=message):
        check_plugin(module)
