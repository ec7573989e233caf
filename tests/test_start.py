"""What a process loads and sets before it does any work."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchvision

import reidkit
from reidkit.data import Preprocessing
from reidkit.inference import Model
from reidkit.models import Encoder, resnet18
from reidkit.models.resnet import RESNETS
from reidkit.models.weights import Uninitialised

HEAVY = {"torchvision", "torch._dynamo", "sympy", "kornia", "scipy", "sklearn", "matplotlib", "timm", "huggingface_hub"}


def test_embedding_and_searching_import_nothing_heavy(tmp_path, toy_root):
    model, images = tmp_path / "model.safetensors", toy_root / "cam1" / "0001"
    Model(Encoder(resnet18()), {"name": "resnet18", "options": {}}, Preprocessing((32, 16)), False).save(model)
    commands = [
        ["embed", model, images, "--modality", "visible", "--output", tmp_path / "a.npz"],
        ["index", model, images, "--modality", "visible", "--output", tmp_path / "index"],
        ["search", tmp_path / "index", images, "--modality", "infrared"],
    ]
    script = f"""
import sys
from reidkit.cli import main
assert not any(map(main, {[list(map(str, words)) for words in commands]}))
print(*sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout
    loaded = set(printed.splitlines()[-1].split())
    assert "reidkit.search" in loaded and not loaded & {*HEAVY, "reidkit.components"}


@pytest.mark.parametrize(
    ("given", "spins"), [({}, 3000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_openmp_spins_briefly_unless_the_user_says_otherwise(given, spins):
    if not (library := next(Path(torch.__file__).parent.glob("lib/libgomp*"), None)):
        pytest.skip("needs a torch that ships GNU's OpenMP")
    others = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "KMP_"))}
    script = f"import reidkit, ctypes; ctypes.CDLL({str(library)!r})"
    environment = {**others, **given, "OMP_DISPLAY_ENV": "verbose"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True, text=True)
    assert re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr) == [str(spins)]


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_a_seed_gives_torchvisions_resnet_and_leaves_the_same_later_draws(name):
    images = torch.randn(2, 3, 32, 32)
    with torch.random.fork_rng([]):
        reference, draws = torchvision.models.get_model(name), torch.get_rng_state()
    backbone, reference.fc = RESNETS[name](last_stride=2), torch.nn.Identity()
    assert torch.get_rng_state().equal(draws)
    own, wanted = backbone.state_dict(), backbone.adapt(reference.state_dict())
    assert list(own) == list(wanted) and all(own[key].equal(wanted[key]) for key in own)
    for features in (ours := backbone(backbone.stem(images))[-1].flatten(1), theirs := reference(images)):
        features.square().sum().backward()
    assert ours.equal(theirs) and backbone.stem.conv1.weight.grad.equal(reference.conv1.weight.grad)


@pytest.mark.parametrize("name", RESNETS)
def test_every_depth_has_torchvisions_layers_and_can_be_built_without_a_draw(name):
    draws = torch.get_rng_state()
    with Uninitialised(), torch.device("meta"):
        reference = torchvision.models.get_model(name).state_dict()
    with Uninitialised():
        backbone = RESNETS[name]()
    assert torch.get_rng_state().equal(draws)
    wanted = [(backbone.rename(key), value.shape) for key, value in reference.items() if not key.startswith("fc.")]
    assert [(key, value.shape) for key, value in backbone.state_dict().items()] == wanted


def test_a_model_opens_with_every_weight_of_its_file(tmp_path):
    model = Model(Encoder(resnet18()).eval(), {"name": "resnet18", "options": {}}, Preprocessing((32, 16)), False)
    model.save(tmp_path / "model.safetensors")
    opened, images = reidkit.load(tmp_path, device="cpu", precision="fp32"), torch.rand(2, 3, 32, 16)
    assert opened.embed(images, modality="visible").equal(model.embed(images, modality="visible"))
    # A card without bfloat16 falls back on float32.
    with torch.no_grad():
        unfolded = reidkit.load(tmp_path, device="cpu", precision="fp16").encoder(images)
        assert unfolded.embedding.equal(model.encoder(images).embedding)
