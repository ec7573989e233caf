import importlib
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

import reidkit
from reidkit import UsageError, export
from reidkit.data import Preprocessing
from reidkit.inference import Model
from reidkit.models import Architecture, Encoder, resnet18
from support import REPOSITORY, TinyBackbone, assert_near


@pytest.mark.parametrize("interpolation", export.KERNELS)
@pytest.mark.parametrize("shape", [(100, 37), (100, 16), (32, 9), (20, 9), (32, 16), (1, 1), (15, 200)])
def test_the_resize_is_pillows(interpolation, shape):
    pixels = torch.randint(50, 200, (*shape, 3), dtype=torch.uint8)
    wanted = np.array(Image.fromarray(pixels.numpy()).resize((16, 32), Image.Resampling[interpolation.upper()]))
    difference = (
        export.resize(pixels[None].float(), (32, 16), export.KERNELS[interpolation])[0] - torch.tensor(wanted)
    ).abs()
    assert difference.max() <= 1 and difference.mean() < (0.05 if shape[0] == 32 or shape[1] == 16 else 0.3)


def test_the_file_embeds_raw_images_of_both_modalities(cli, crops, tmp_path):
    head = {"pooling": "learned_gem", "layers": (1, 2), "stripes": 3, "columns": 2, "centring": True}
    encoder = Encoder(resnet18(), Architecture(two_stems=True, non_local=1, **head))
    encoder.centring.means.normal_()
    for name, value in encoder.named_parameters():
        if "infrared_stem" in name or "non_local" in name:
            value.data += 0.1 * torch.randn_like(value)
    Model(encoder, {"name": "resnet18", "options": {}}, Preprocessing((64, 32), "lanczos"), True).save(tmp_path / "m")
    cli("export", "m", "--output", "m.onnx")
    assert str(REPOSITORY).encode() not in (tmp_path / "m.onnx").read_bytes()

    paths, session = sorted(crops.glob("visible/cam1/*"))[:5], onnxruntime.InferenceSession(tmp_path / "m.onnx")
    images, model = np.array([Image.open(path) for path in paths]), reidkit.load("m", precision="fp32")
    wanted = [model.embed(paths, modality=modality) for modality in ("visible", "infrared")]
    assert (wanted[0] - wanted[1]).abs().max() > 0.01
    for infrared in (False, True):
        assert_near(session.run(None, {"images": images, "infrared": np.full(5, infrared)})[0], wanted[infrared], 2e-4)


def test_a_file_that_disagrees_is_not_written(own_run, registry, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "IMAGENET_MEAN", (0.5, 0.5, 0.5))
    with pytest.raises(UsageError, match="was not written"):
        export.export_onnx(own_run, tmp_path / "m.onnx", registry=registry)
    assert not (tmp_path / "m.onnx").exists()


def test_swifts_head_exports_in_both_forms_and_a_coarse_int8_is_refused(cli, crops, tmp_path, monkeypatch):
    encoder = Encoder(TinyBackbone(), Architecture(layers=(1, 2), projection=32, neck="none"))
    encoder.head.locator.normal_(std=0.02)
    model = Model(encoder.eval(), {"name": "tiny", "options": {}}, Preprocessing((64, 32)), False)
    model.save(tmp_path / "m")
    graph = export._convert(model, "int8")
    monkeypatch.setattr(export, "_convert", lambda *_: graph)  # Tracing takes seconds, and the rest does not.
    cli("export", "m", "--output", "float.onnx")

    command = ["export", "m", "--int8", "--output", "int8.onnx"]
    assert "needs images" in cli(*command, status=2).err
    command += ["data.name=folder", "data.root=crops"]
    with monkeypatch.context() as patch:
        # Ranges that are set on black pictures clip every real one.
        black = iter([{"images": np.zeros((1, 64, 32, 3), np.uint8), "infrared": np.array([True])}])
        quantise = export._quantise
        patch.setattr(export, "_quantise", lambda graph, _: quantise(graph, black))
        assert "was not written" in cli(*command, status=2).err and not (tmp_path / "int8.onnx").exists()
    assert "agrees" in cli(*command).out

    stored = onnx.load(tmp_path / "int8.onnx").graph.initializer
    kernels = [onnx.numpy_helper.to_array(each) for each in stored if list(each.dims[2:]) == [3, 3]]
    assert len(kernels) == 3 and all(each.dtype == np.int8 and abs(each).max() <= 64 for each in kernels)
    paths = sorted(crops.glob("infrared/cam3/*"))
    feed = {"images": np.array([Image.open(path) for path in paths]), "infrared": np.full(len(paths), True)}
    (vectors,) = onnxruntime.InferenceSession(tmp_path / "int8.onnx").run(None, feed)
    assert_near(vectors, model.embed(paths, modality="infrared"), 0.03)


@pytest.mark.parametrize("infrared", [np.arange(30) % 3 == 0, np.full(30, False)])
def test_agreement_is_the_reciprocal_rank_of_the_original_match(infrared):
    rng = np.random.default_rng(0)
    original = rng.normal(size=(30, 8))
    other, ranks = original + 0.5 * rng.normal(size=(30, 8)), []
    for row in range(30):
        offered = [each for each in range(30) if (infrared[each] != infrared[row] if infrared.any() else each != row)]
        best = offered[np.argmax(original[offered] @ original[row])]
        ranks.append(1 + np.array(offered)[np.argsort(-other[offered] @ other[row])].tolist().index(best))
    assert export.agreement(original, other, infrared) == pytest.approx(np.mean(1 / np.array(ranks)))
    assert max(export.agreement(original, np.full((30, 8), value), infrared) for value in (1.0, np.nan)) < 0.1


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "reidkit.export")
    with pytest.raises(UsageError, match=r"onnxruntime cannot be imported.*extra onnx"):
        importlib.import_module("reidkit.export")
