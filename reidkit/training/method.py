"""What the loop asks of a method."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.augmentation import View, pipeline
from reidkit.data import ImageSet, Modality
from reidkit.models import Encoder, Features
from reidkit.training.separable import deferred_batches, is_separable
from reidkit.training.terms import Labelled, LossTerms, Term
from reidkit.utils.distributed import current_world


class Part(NamedTuple):
    """One named part of a batch, on the device: (N, 3, H, W) augmented images, with (N,) indices and labels."""

    images: Tensor
    indices: Tensor
    labels: Tensor


Batch = Mapping[str, Part]


class Draw(NamedTuple):
    """The plan for one part of every batch of an epoch. `indices` and `labels` have the shape (steps, N)."""

    images: ImageSet
    view: View
    indices: Tensor
    labels: Tensor

    def parts(self) -> Iterator[Part]:
        device = self.images.device
        if current_world().size > 1 and is_separable(self.view):
            # Only the encoder knows which rows are this process's, once the method has joined the parts.
            batches = deferred_batches(self.images, self.view, self.indices)
        else:
            batches = map(pipeline(self.view, device), self.images.batches(self.indices, self.indices.shape[1]))
        for images, indices, labels in zip(batches, self.indices.to(device), self.labels.to(device), strict=True):
            yield Part(images.contiguous(memory_format=torch.channels_last), indices, labels)


Plan = Mapping[str, Draw]


class Output(NamedTuple):
    """What a method computes from one batch."""

    losses: Mapping[str, Tensor]
    """The unweighted value of each loss term, by name."""
    features: Mapping[str, Any] = {}
    """This carries whatever `update` and `embeddings` need."""
    statistics: Mapping[str, Tensor] = {}
    """The log gets each epoch's mean of these scalars."""


class Substep(NamedTuple):
    """One step of the optimiser within an iteration."""

    forward: Callable[[Batch], Output]
    update: Callable[[Batch, Output], None]


class Method(nn.Module):
    """One stage's networks and all of its state, so that `state_dict()` is a whole checkpoint.

    A subclass that is registered as a `method` is built as `cls(options, stage, handover)`. Its nested dataclass
    `Options` extends `Procedure`, and its attribute `needs` is a `reidkit.methods.Needs`. Both are optional.

    `forward` and `update` may be recorded once and replayed. They keep fixed shapes, read no value back to the
    host, and take all that varies from buffers. A buffer that they use is refilled in place, never replaced.
    """

    restarts_optimizer: ClassVar[bool] = False
    """Whether the optimiser starts afresh each epoch."""
    default_steps: int | None = None
    """The steps in an epoch, if neither the options nor the config set them."""
    class_count: int | None = None
    """Every label in `embeddings` is below this. By default it is the number of training images."""

    def __init__(self, encoder: Encoder, terms: Mapping[str, Term | float] = {}) -> None:
        super().__init__()
        self.encoder, self.terms = encoder, LossTerms(terms)
        self.loss_weights = nn.Buffer(torch.tensor(list(self.terms.weights.values()), dtype=torch.float32))
        self._passes: list[tuple[list[Tensor], Tensor]] = []
        self._configured = False

    def configure(self, changes: Mapping[str, Term], images: int) -> None:
        """Apply `method.losses`. The core calls this before it makes the optimiser."""
        if self._configured:  # A method that is fitted again keeps what its losses have learnt.
            return
        self._configured = True
        self.terms.configure(changes, self.encoder.width, self.class_count or images)
        self.loss_weights = nn.Buffer(self.loss_weights.new_tensor(list(self.terms.weights.values())))
        if (self.terms.added or self.terms.replaced) and type(self).embeddings is Method.embeddings:
            self.encoder.register_forward_hook(_remembering(self._passes), with_kwargs=True)

    def objective(self, forward: Callable[[Batch], Output]) -> Callable[[Batch], Output]:
        """Return `forward`, extended by the terms that the config has added or replaced."""

        def extended(batch: Batch) -> Output:
            self._passes.clear()
            output = forward(batch)
            return Output(self.terms(output.losses, self.embeddings(batch, output)), output.features, output.statistics)

        return extended if self.terms.added or self.terms.replaced else forward

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        """Return what further loss terms work on, in groups within which a label means one person.

        By default, each part of the batch that went through the encoder is a group. Override this to join parts
        that share their labels, or if a part's labels are not people.
        """
        return {
            name: Labelled(rows, part.labels)
            for inputs, embedding in self._passes
            for images, rows in zip(inputs, embedding.split([len(each) for each in inputs]), strict=True)
            for name, part in batch.items()
            if part.images is images
        }

    def start(self) -> None:
        """Prepare before the first epoch. A resumed run skips this."""

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        """Relabel, and draw the epoch's batches."""
        raise NotImplementedError

    def rounds(self, epoch: int, steps: int, rng: np.random.Generator) -> Iterator[Plan]:
        """Yield the epoch in pieces, to draw again within it. Each is asked for when the last has run."""
        yield self.plan(epoch, steps, rng)

    def forward(self, batch: Batch) -> Output:
        """Compute the loss terms of a batch, whose parts have the names that `plan` gave them."""
        raise NotImplementedError

    def update(self, batch: Batch, output: Output) -> None:
        """Write memories and teachers, after the optimiser's step and without gradients."""

    def substeps(self) -> Sequence[Substep]:
        """Return the optimiser steps of one iteration, in order."""
        return [Substep(self.forward, self.update)]

    def after_step(self, batch: Batch) -> None:
        """Edit labels. This is never recorded, so it may do anything."""

    def finish(self) -> None:
        """Make the final labels, after the last epoch."""

    def labels(self) -> Mapping[Modality, Tensor]:
        """Return, by modality, the current pseudo-label of each training image, with -1 for an outlier."""
        return {}

    def links(self) -> Tensor | None:
        """Return the visible class of each infrared image, or -1, if the method links the modalities so."""
        return None

    def notes(self) -> Mapping[str, float | list[int]]:
        """Return any other figures for the epoch's line in the log."""
        return {}


def _remembering(passes: list[tuple[list[Tensor], Tensor]]) -> Callable[..., None]:
    """A hook that keeps the images and embeddings of an encoder's passes with gradients."""

    def hook(encoder: Encoder, arguments: tuple[Any, ...], options: dict[str, Any], features: Features) -> None:
        if torch.is_grad_enabled():
            given = [*arguments, options.get("visible"), options.get("infrared")]
            passes.append(([images for images in given if images is not None], features.embedding))

    return hook
