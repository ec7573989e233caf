import json
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn
from torchvision import transforms

import reidkit
from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD
from reidkit.models.converters.reading import read_checkpoint
from support import assert_near

SIZE = ["--size", 64, 32]
SCORES = {"cmc": np.zeros(20, np.float32), "mAP": np.float64(0.5), "epoch": 3}


def resnet(last_stride=1):
    net = torchvision.models.resnet18(num_classes=2)
    net.layer4[0].conv1.stride = net.layer4[0].downsample[0].stride = (last_stride, last_stride)
    return net


def under(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


def stem(net):
    return nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)


def stages(net):
    return nn.Sequential(net.layer1, net.layer2, net.layer3, net.layer4)


def trained(*modules):
    for layer in nn.ModuleList(modules).eval().modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.running_mean.normal_(0, 0.1), layer.running_var.uniform_(0.5, 1.5)
    return modules


def torchreid():
    (net,) = trained(resnet(last_stride=2))
    state = {name.replace(".fc.", ".classifier."): tensor for name, tensor in under("module.", net).items()}
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer := torch.optim.Adam(net.parameters()), [20])
    saved = {"state_dict": state, "optimizer": optimizer.state_dict(), "scheduler": schedule.state_dict()}
    return saved, Image.BILINEAR, lambda images: stages(net)(stem(net)(images)).mean((2, 3))


def fastreid():
    net, neck = trained(resnet(), nn.BatchNorm2d(512))
    net.maxpool, net.fc = nn.MaxPool2d(3, 2, ceil_mode=True), nn.Identity()
    state = under("backbone.", net) | under("heads.bottleneck.0.", neck) | {"heads.pool_layer.p": torch.tensor([2.0])}

    def features(images):
        return neck(stages(net)(stem(net)(images)).square().mean((2, 3), keepdim=True).sqrt()).flatten(1)

    return {"model": state | {"heads.weight": torch.zeros(2, 512)}}, Image.BICUBIC, features


def adca():
    visible, thermal, base, neck = trained(resnet(), resnet(), resnet(), nn.BatchNorm1d(512))
    state = under("module.visible_module.visible.", visible) | under("module.thermal_module.thermal.", thermal)
    state |= under("module.base_resnet.base.", base) | under("module.bottleneck.", neck)

    def one_side(images):
        return F.normalize(neck(stages(base)(stem(thermal)(images)).pow(3).mean((2, 3)).pow(1 / 3)))

    return {"state_dict": state}, Image.LANCZOS, lambda images: one_side(images) + one_side(images.flip(3))


def otla():
    net, neck = trained(resnet(), nn.BatchNorm1d(512))
    state = {name: tensor for name, tensor in net.state_dict().items() if name.startswith("layer")}
    state |= under("layer0.", stem(net)) | under("bottleneck.", neck) | under("bottleneck_0.", nn.BatchNorm1d(64))
    return {"main_net": state}, Image.LANCZOS, lambda images: neck(stages(net)(stem(net)(images)).mean((2, 3)))


@pytest.mark.parametrize("project", [torchreid, fastreid, adca, otla])
@torch.no_grad()
def test_a_converted_model_gives_the_originals_features(project, cli):
    saved, resampling, features = project()
    torch.save(saved | SCORES, "checkpoint.pth", _use_new_zipfile_serialization=project is not otla)
    assert "--size 64 32" in cli("convert", "checkpoint.pth", "--output", "model.safetensors", *SIZE).out
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 40, 3), dtype=np.uint8))
    inputs = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)(
        transforms.ToTensor()(image.resize((32, 64), resampling))
    )
    model = reidkit.load("model.safetensors", device="cpu", precision="fp32")
    assert_near(model.embed([image], modality="infrared"), F.normalize(features(inputs[None])), 1e-4)


def test_a_model_file_is_scored_on_a_benchmark_and_is_never_replaced(cli, toy_root):
    torch.save(otla()[0], "checkpoint.pth")
    cli("convert", "checkpoint.pth", "--output", "model.safetensors", *SIZE)
    assert "already exists" in cli("convert", "checkpoint.pth", "--output", "model.safetensors", status=2).err
    assert "data.name=NAME" in cli("evaluate", "model.safetensors", status=2).err
    printed = cli("evaluate", "model.safetensors", "data.name=sysu", f"data.root={toy_root}", "--json").out
    results = json.loads(printed[printed.index("{") :])
    assert (results["size"], [entry["mode"] for entry in results["results"]]) == ([64, 32], ["all", "indoor"])


def test_a_checkpoint_with_the_byte_strings_of_python_2_is_read(tmp_path):
    torch.save(
        {"net": {"w": torch.ones(1)}, "mAP": "four"}, path := tmp_path / "old", _use_new_zipfile_serialization=False
    )
    text = b"X\x04\0\0\0four"
    assert text in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(text, b"U\x04\xff\xfe\xfd\xfc"))
    assert read_checkpoint(path) == ("net", {"w": torch.ones(1)})


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (lambda: {"net": adca()[0]["state_dict"]}, "do not tell --mirror"),
        (lambda: fastreid()[0], "do not tell --size"),
        (lambda: otla()[0]["main_net"] | {"layer1.0.se.weight": torch.ones(1)}, "such as backbone.layer1.0.se.weight"),
        (lambda: {"backbone.conv1.weight": torch.ones(1), "pixel_mean": torch.ones(3)}, "not ImageNet's"),
        (lambda: {"encoder.weight": torch.ones(1)}, "first tensor is encoder.weight"),
        (lambda: [1, 2], "holds no state_dict"),
        (lambda: {"net": Hostile()}, "could run any code"),
    ],
)
def test_what_cannot_be_converted_exactly_is_refused(saved, cause, cli, tmp_path):
    torch.save(saved(), "checkpoint.pth")
    assert cause in cli("convert", "checkpoint.pth", "--output", "model.safetensors", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.pth"]
