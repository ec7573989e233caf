"""Samplers plan a whole epoch at once, as a (steps, batch) tensor of image indices. Negative labels sit out."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Annotated, NamedTuple, Protocol

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.options import Count, Kind
from reidkit.utils.arrays import Integers, as_tensor, integers

logger = logging.getLogger(__name__)

Several = Annotated[int, Field(ge=2)]


class EpochSampler(Protocol):
    def __call__(self, labels: Tensor, cameras: Tensor, steps: int, rng: np.random.Generator, /) -> Tensor:
        """From the (images,) labels and cameras, draw a (steps, batch) tensor of image indices."""


@dataclass(frozen=True)
class CrossCameraSampler:
    """Draws, for each label in turn, one anchor and then `instances - 1` of its images from other cameras.

    It is the sampler of SpCL (Ge et al., NeurIPS 2020) and of its successors.
    """

    batch_size: Several = 64
    instances: Count = 4
    use_cameras: bool = True

    def __call__(self, labels: Integers, cameras: Integers, steps: int, rng: np.random.Generator) -> Tensor:
        groups = list(members_by_label(labels).values())
        if not groups:
            raise UsageError("No image has a label, so there is nothing to sample.")
        chained = sum(self.instances if len(members) > 1 else 1 for members in groups) < self.batch_size
        if chained:
            logger.warning("%d clusters do not fill a batch of %d, so they repeat.", len(groups), self.batch_size)
        places = integers(cameras, "cameras", len(labels)).cpu().numpy()
        batches: list[list[int]] = []
        batch: list[int] = []
        while True:
            for group in rng.permutation(len(groups)):
                batch += self.draw(groups[group], places, rng)
                while len(batch) >= self.batch_size:
                    batches.append(batch[: self.batch_size])
                    batch = batch[self.batch_size :]
                    if len(batches) == steps:
                        return torch.tensor(batches)
            # A pass drops its incomplete last batch, unless passes must be chained to fill even one.
            if not chained:
                batch = []

    def draw(self, members: np.ndarray, cameras: np.ndarray, rng: np.random.Generator) -> list[int]:
        anchor = self.anchor(members, rng)
        if len(members) == 1:
            return [int(anchor)]
        pool = members[cameras[members] != cameras[anchor]]
        if same_camera := not self.use_cameras or len(pool) == 0:
            pool = members[members != anchor]
        return [int(anchor), *self.companions(pool, same_camera, rng).tolist()]

    def anchor(self, members: np.ndarray, rng: np.random.Generator) -> int:
        return members[rng.integers(len(members))]

    def companions(self, pool: np.ndarray, same_camera: bool, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(pool, self.instances - 1, replace=len(pool) < self.instances)


class Pairs(NamedTuple):
    """Visible indices, infrared indices and labels, each (steps, batch). The two images at a position share a class."""

    visible: Tensor
    infrared: Tensor
    labels: Tensor


@dataclass(frozen=True)
class PairedSampler:
    """Draws batches of `classes` distinct classes, each with `instances` visible and as many infrared images."""

    classes: Several = 4
    instances: Count = 8

    @property
    def batch_size(self) -> int:
        """The number of images of one modality in a batch."""
        return self.classes * self.instances

    def __call__(
        self, visible: Integers, infrared: Integers, steps: int, rng: np.random.Generator, *, cycled: bool = True
    ) -> Pairs:
        """Draw the classes that both modalities have. Cycling uses up classes and images before any repeats."""
        pools = members_by_label(visible), members_by_label(infrared)
        slots = self._slots(sorted(pools[0].keys() & pools[1].keys()), steps, rng, cycled)
        visible_images, infrared_images = (self._fill(slots, pool, rng, cycled) for pool in pools)
        return Pairs(visible_images, infrared_images, self._labels(slots))

    def unpaired(self, visible: Integers, infrared_count: int, steps: int, rng: np.random.Generator) -> Pairs:
        """Draw before infrared images have labels: they cycle through the slots whatever the class."""
        pool = members_by_label(visible)
        slots = self._slots(sorted(pool), steps, rng, cycled=True)
        infrared = _cycle(np.arange(infrared_count), steps * self.batch_size, rng).reshape(steps, -1)
        return Pairs(self._fill(slots, pool, rng, cycled=False), torch.from_numpy(infrared), self._labels(slots))

    def _slots(self, labels: list[int], steps: int, rng: np.random.Generator, cycled: bool) -> np.ndarray:
        if len(labels) < 2:
            raise UsageError(
                f"A batch needs at least 2 classes with images in both modalities, and there are {len(labels)}."
            )
        if len(labels) < self.classes:
            logger.warning("%d classes do not fill a batch of %d classes, so they repeat.", len(labels), self.classes)
            return np.stack([_cycle(np.array(labels), self.classes, rng) for _ in range(steps)])
        if cycled:
            return np.array(list(islice(self._cycled_slots(labels, rng), steps)))
        return np.stack([rng.choice(labels, self.classes, replace=False) for _ in range(steps)])

    def _cycled_slots(self, labels: list[int], rng: np.random.Generator) -> Iterator[list[int]]:
        waiting: list[int] = []
        while True:
            batch, waiting = waiting[: self.classes], waiting[self.classes :]
            if len(batch) < self.classes:
                waiting = rng.permutation(labels).tolist()
                # Classes already in this batch keep their place for a later one.
                for label in [label for label in waiting if label not in batch][: self.classes - len(batch)]:
                    waiting.remove(label)
                    batch.append(label)
            yield batch

    def _fill(self, slots: np.ndarray, pool: dict[int, np.ndarray], rng: np.random.Generator, cycled: bool) -> Tensor:
        images = np.empty((slots.size, self.instances), dtype=np.int64)
        for label, places in members_by_label(slots.ravel()).items():
            count = len(places) * self.instances
            drawn = _cycle(pool[label], count, rng) if cycled else rng.choice(pool[label], count)
            images[places] = drawn.reshape(-1, self.instances)
        return torch.from_numpy(images.reshape(len(slots), -1))

    def _labels(self, slots: np.ndarray) -> Tensor:
        return torch.from_numpy(slots.repeat(self.instances, axis=1))


Sampler = Annotated[EpochSampler | PairedSampler, Kind("sampler")]


def draw_images(sampler: Sampler, labels: Tensor, cameras: Tensor, steps: int, rng: np.random.Generator) -> Tensor:
    """Draw one modality's (steps, batch) image indices with any sampler, and check them."""
    if isinstance(sampler, PairedSampler):
        return sampler(labels, labels, steps, rng).visible
    name = f"The indices from {type(sampler).__name__}"
    drawn = as_tensor(sampler(labels.to("cpu", copy=True), cameras.clone(), steps, rng)).cpu()
    if drawn.ndim != 2 or len(drawn) != steps or drawn.numel() == 0:
        raise UsageError(f"{name} must have the shape ({steps} steps, batch), not {tuple(drawn.shape)}.")
    indices = integers(drawn.flatten(), name)
    if indices.min() < 0 or indices.max() >= len(labels) or (labels.cpu()[indices] < 0).any():
        raise UsageError(f"{name} must be from 0 to {len(labels) - 1}, and leave out the outliers, labelled -1.")
    return indices.view(steps, -1)


def draw_pairs(
    sampler: Sampler,
    visible: Tensor,
    cameras: Tensor,
    infrared: Tensor,
    steps: int,
    rng: np.random.Generator,
    *,
    cycled: bool = True,
) -> Pairs:
    """Draw both modalities with any sampler, from their labels and the visible cameras.

    A sampler of one modality draws the visible images, and each then gets an infrared image of its class.
    """
    if isinstance(sampler, PairedSampler):
        return sampler(visible, infrared, steps, rng, cycled=cycled)
    visible, pools = visible.cpu(), members_by_label(infrared)
    indices = draw_images(sampler, visible.where(torch.isin(visible, infrared.cpu()), -1), cameras, steps, rng)
    partners = np.empty(indices.numel(), dtype=np.int64)
    for label, places in members_by_label(visible[indices].flatten()).items():
        partners[places] = _cycle(pools[label], len(places), rng)
    return Pairs(indices, torch.from_numpy(partners).view_as(indices), visible[indices])


def batch_size_of(sampler: Sampler, labels: Tensor, cameras: Tensor) -> int:
    """Return the images of one modality in a batch. A sampler with no `batch_size` is asked for one batch."""
    if hasattr(sampler, "batch_size"):
        return sampler.batch_size
    return draw_images(sampler, labels, cameras, 1, np.random.default_rng(0)).shape[1]


def members_by_label(labels: Integers) -> dict[int, np.ndarray]:
    values = integers(labels, "labels").cpu().numpy()
    order = np.argsort(values, kind="stable")
    names, starts = np.unique(values[order], return_index=True)
    return {int(name): members for name, members in zip(names, np.split(order, starts[1:]), strict=False) if name >= 0}


def _cycle(pool: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draws without replacement from a pool that refills when it is empty."""
    return rng.permuted(np.tile(pool, (-(-count // len(pool)), 1)), axis=1).ravel()[:count]
