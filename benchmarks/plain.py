"""The two baseline training loops. They have only the backbone, cross-entropy and Adam, which flatters them."""

import copy
import os
from collections.abc import Iterator
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from benchmarks.harness import Bench
from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD

CLASSES = 395


class Shape(NamedTuple):
    backbone: str
    size: tuple[int, int]
    images: int
    """In one pass."""
    passes: int = 1
    teachers: bool = False
    """Whether each pass is repeated without gradients, as in MMT."""


def resnet(name: str, classes: int | None = CLASSES) -> nn.Module:
    network = torchvision.models.get_model(name, num_classes=classes or 1)
    network.fc = network.fc if classes else nn.Identity()
    for layer in network.layer4[0].modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
    return network


class Augmented(Dataset):
    """Images already decoded and resized, augmented one at a time, as in OTLA's and ADCA's code."""

    def __init__(self, size: tuple[int, int], length: int) -> None:
        self.pixels, self.length = np.random.default_rng(0).integers(256, size=(64, *size, 3), dtype=np.uint8), length
        steps = [transforms.ToPILImage(), transforms.Pad(10), transforms.RandomCrop(size)]
        steps += [transforms.RandomHorizontalFlip(), transforms.ToTensor()]
        self.view = transforms.Compose(
            [*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD), transforms.RandomErasing()]
        )

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.view(self.pixels[index % len(self.pixels)]), index % CLASSES


def papers_way(shape: Shape, steps: int, bench: Bench) -> float:
    data, workers = Augmented(shape.size, 10**7), min(4, os.cpu_count() or 1)
    loader = DataLoader(data, shape.images, num_workers=workers, multiprocessing_context="fork")
    return _loop(shape, steps, bench, iter(loader), tuned=False)


def tuned(shape: Shape, steps: int, bench: Bench) -> float:
    """Its batch is already on the device, with no augmentation."""
    images = torch.randn(shape.images, 3, *shape.size, device=bench.device).contiguous(
        memory_format=torch.channels_last
    )
    return _loop(
        shape, steps, bench, repeat((images, torch.randint(CLASSES, (shape.images,)).to(bench.device))), tuned=True
    )


def _loop(shape: Shape, steps: int, bench: Bench, batches: Iterator[tuple[Tensor, Tensor]], tuned: bool) -> float:
    device, layout, bf16 = bench.device, torch.channels_last if tuned else torch.contiguous_format, bench.runtime.bf16
    network = resnet(shape.backbone).to(device, memory_format=layout)
    teacher = copy.deepcopy(network).requires_grad_(False) if shape.teachers else None
    optimizer = torch.optim.Adam(network.parameters(), weight_decay=5e-4, fused=tuned or None)

    def epoch(count: int) -> None:
        for _ in range(count * shape.passes):
            images, labels = (each.to(device) for each in next(batches))
            with torch.autocast(device.type, torch.bfloat16, enabled=tuned and bf16):
                logits = network(images)
                loss = F.cross_entropy(logits, labels)
                if teacher:
                    loss = loss + F.cross_entropy(logits, teacher(images).softmax(dim=1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    epoch(max(1, steps // 4))
    return bench.once(lambda: epoch(steps)) / steps
