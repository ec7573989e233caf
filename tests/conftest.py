import os

import pytest
import torch

from reidkit import runs
from reidkit.data.toy import write_toy
from reidkit.registry import Registry
from support import QUICK, TinyBackbone


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["REIDKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)


@pytest.fixture
def registry():
    """The installed plugins, and a backbone small enough to train in milliseconds."""
    registry = Registry.discover()
    registry.add("backbone", "tiny", TinyBackbone)
    return registry


@pytest.fixture(scope="session")
def toy_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("toy")
    write_toy(root, "tiny")
    return root


@pytest.fixture
def train(registry, toy_root, tmp_path):
    """Runs a recipe in miniature, and returns its folder."""

    def run(*overrides, name="run", config="projects/otla/sysu.yaml", resume=False, data=None):
        data = data or ["data.name=toy", "data.scale=tiny", f"data.root={toy_root}"]
        words = [*QUICK, "model.backbone=tiny", *data, *overrides]
        runs.train(config, words, output=tmp_path / name, resume=resume, registry=registry)
        return tmp_path / name

    return run
