import os
import shutil

import pytest
import torch

from reidkit import runs
from reidkit.cli import main
from reidkit.data import Preprocessing
from reidkit.data.toy import write_toy
from reidkit.inference import Model
from reidkit.models import Encoder
from reidkit.registry import Registry
from support import OWN, QUICK, TinyBackbone, write_regdb

collect_ignore = ["test_recipes.py", "test_learning.py", "test_journey.py"]
"""The slow tier runs only when it is named, as `make test-recipes` does."""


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


@pytest.fixture
def cli(registry, monkeypatch, tmp_path, capsys):
    """Runs a command in a scratch folder, checks its status, and returns what it printed."""
    monkeypatch.setattr(Registry, "discover", classmethod(lambda cls: registry))
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        returned, printed = main(list(map(str, arguments))), capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


@pytest.fixture
def crops(toy_root, tmp_path):
    """The tiny toy set as a user's two folders. A file is named PERSON_CAMERA_NUMBER."""
    for source in toy_root.glob("cam*/*/*.jpg"):
        camera = source.parts[-3]
        folder = tmp_path / "crops" / ("infrared" if camera in ("cam3", "cam6") else "visible") / camera
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, folder / f"{source.parent.name}_{camera}_{source.name}")
    return tmp_path / "crops"


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "tiny.safetensors"
    Model(Encoder(TinyBackbone()), {"name": "tiny", "options": {}}, Preprocessing((32, 16)), mirror=False).save(path)
    return path


@pytest.fixture
def regdb(tmp_path, toy_root):
    return write_regdb(tmp_path / "RegDB", toy_root)


@pytest.fixture
def own_run(train, crops):
    """A finished run on the two folders."""
    return train(*OWN, "train.epochs=1", config="projects/custom/bmil.yaml", data=[f"data.root={crops}"])
