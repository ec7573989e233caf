import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import reidkit
from reidkit import UsageError, export
from reidkit.data import Preprocessing
from reidkit.inference import Model
from reidkit.models import Architecture, Encoder, resnet18
from support import REPOSITORY, assert_near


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
