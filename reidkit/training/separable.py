"""Augmenting some rows of a batch just as they would be augmented within the whole of it."""

from collections.abc import Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from reidkit.augmentation import Erase, Flip, Grayscale, Jitter, Normalize, PadCrop, Parameters, View, pipeline
from reidkit.data import ImageSet
from reidkit.utils.deferred import Deferred, Rows

Transform = TypeVar("Transform", bound=type)

_AXES: dict[type, dict[str, int | None]] = {}


def separable(transform: Transform, **axes: int | None) -> Transform:
    """Declare that a kornia transform keeps the shape, treats each image alone and draws only in `forward_parameters`.

    Each process of a distributed run then applies it to its own images alone. A parameter has an entry for each image
    along axis 0, unless `axes` gives another, or None for one that the batch shares. Subclasses are not included.
    """
    _AXES[transform] = {"forward_input_shape": None, **axes}
    return transform


for _transform in (Erase, Flip, Grayscale, Normalize, PadCrop):
    separable(_transform)
separable(Jitter, amounts=1, order=None)


def is_separable(view: View) -> bool:
    return all(type(step) in _AXES for step in view)


def deferred_batches(images: ImageSet, view: View, indices: Tensor) -> Iterator[Tensor]:
    """Yield the augmented batches of (steps, N) indices, with every random draw made and no image read yet."""
    steps: list[Any] = list(pipeline(view, images.device).children())
    shape = (indices.shape[1], 3, *images.pixels.shape[1:3])
    # The rows that one batch is asked for will be wanted of the next, so they are read ahead.
    ahead: dict[Rows, tuple[int, Iterator[Tensor]]] = {}

    def read(number: int, rows: Rows) -> Tensor:
        if rows not in ahead or ahead[rows][0] != number:
            ahead[rows] = number, images.batches(indices[number:, list(rows)], len(rows))
        ahead[rows] = number + 1, ahead[rows][1]
        return next(ahead[rows][1])

    # This runs inside a method's forward pass, whose autocast is not meant for the transforms.
    @torch.autocast(images.device.type, enabled=False)
    def make(number: int, draws: list[Parameters], rows: Rows) -> Tensor:
        batch = read(number, rows)
        # A blocking copy would make the host wait for the last step.
        chosen = torch.tensor(rows).to(images.device, non_blocking=True)
        for step, drawn in zip(steps, draws, strict=True):
            axes = dict.fromkeys(drawn, 0) | _AXES[type(step)]
            own = {
                name: each if (axis := axes[name]) is None else each.index_select(axis, chosen.to(each.device))
                for name, each in drawn.items()
            }
            batch = step(batch, params=own)
        return batch.contiguous(memory_format=torch.channels_last)

    for number in range(len(indices)):
        yield Deferred(shape, images.device, partial(make, number, [step.forward_parameters(shape) for step in steps]))
