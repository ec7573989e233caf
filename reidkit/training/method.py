"""What the loop asks of a method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.augmentation import View, pipeline
from reidkit.data import ImageSet, Modality
from reidkit.models import Encoder


class Part(NamedTuple):
    """One named part of a batch, on the device."""

    images: Tensor
    indices: Tensor
    labels: Tensor


Batch = Mapping[str, Part]


class Draw(NamedTuple):
    """One part of every batch of an epoch. `indices` and `labels` are (steps, batch)."""

    images: ImageSet
    view: View
    indices: Tensor
    labels: Tensor

    def parts(self) -> Iterator[Part]:
        device = self.images.device
        augment = pipeline(self.view, device)
        batches = self.images.batches(self.indices, self.indices.shape[1])
        for images, indices, labels in zip(batches, self.indices.to(device), self.labels.to(device), strict=True):
            yield Part(augment(images).contiguous(memory_format=torch.channels_last), indices, labels)


Plan = Mapping[str, Draw]


class Output(NamedTuple):
    losses: Mapping[str, Tensor]
    """Unweighted, under the names of the method's weights."""
    features: Mapping[str, Any] = {}
    """Whatever `update` needs."""
    statistics: Mapping[str, Tensor] = {}
    """Scalars to log."""


class Substep(NamedTuple):
    """One step of the optimiser within an iteration."""

    forward: Callable[[Batch], Output]
    update: Callable[[Batch, Output], None]


class Method(nn.Module):
    """One stage's networks and all of its state, so that `state_dict()` is a whole checkpoint.

    `forward` and `update` may be recorded once and replayed. They keep fixed shapes, read no value back to the
    host, and take all that varies from buffers. A buffer that they use is refilled in place, never replaced.
    """

    restarts_optimizer: ClassVar[bool] = False
    """Whether Adam starts afresh each epoch."""

    def __init__(self, encoder: Encoder, loss_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.encoder = encoder
        self.loss_names = tuple(loss_weights)
        self.loss_weights = nn.Buffer(torch.tensor(list(loss_weights.values()), dtype=torch.float32))

    def start(self) -> None:
        """Prepare before the first epoch. A resumed run skips this."""

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        """Relabel, and draw the epoch's batches."""
        raise NotImplementedError

    def rounds(self, epoch: int, steps: int, rng: np.random.Generator) -> Iterator[Plan]:
        """The epoch in pieces, for a method that draws again within it. Each is asked for when the last has run."""
        yield self.plan(epoch, steps, rng)

    def forward(self, batch: Batch) -> Output:
        raise NotImplementedError

    def update(self, batch: Batch, output: Output) -> None:
        """Write memories and teachers, after the optimiser's step and without gradients."""

    def substeps(self) -> Sequence[Substep]:
        """For a method that steps the optimiser more than once an iteration."""
        return [Substep(self.forward, self.update)]

    def after_step(self, batch: Batch) -> None:
        """Edit labels. This is never recorded, so it may do anything."""

    def finish(self) -> None:
        """Make the final labels, after the last epoch."""

    def labels(self) -> Mapping[Modality, Tensor]:
        """The current label of each training image, -1 for none."""
        raise NotImplementedError

    def links(self) -> Tensor | None:
        """The visible class of each infrared image, -1 for none, if the method links the modalities so."""
        return None

    def notes(self) -> Mapping[str, float | list[int]]:
        """Anything else for the epoch's line in the log."""
        return {}
