"""The samplers as torch's own, for `DataLoader(dataset, batch_sampler=...)`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Sampler

from reidkit.errors import UsageError
from reidkit.samplers import CrossCameraSampler, PairedSampler
from reidkit.utils.arrays import Integers, integers


class _Batches(Sampler[list[int]]):
    """Each pass draws anew. With no seed, torch's global generator supplies one."""

    def __init__(self, steps: int, seed: int | None) -> None:
        self.steps, self.epoch = steps, 0
        self.seed = int(torch.randint(2**31, ())) if seed is None else seed

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass the one that this epoch had, as when resuming."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        self.epoch += 1
        yield from self._draw(np.random.default_rng([self.seed, self.epoch - 1])).tolist()

    def _draw(self, rng: np.random.Generator) -> Tensor:
        raise NotImplementedError


class ClusterBatchSampler(_Batches):
    """Yields batches with `instances` images of each pseudo-label, from several cameras where it can.

    Outliers are never drawn.
    """

    def __init__(
        self,
        labels: Integers,
        cameras: Integers | None = None,
        *,
        batch_size: int = 64,
        instances: int = 4,
        steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        """By default, a pass has about as many images as are labelled."""
        _require_positive(batch_size=batch_size, instances=instances, steps=steps)
        self.labels, self.sampler = integers(labels, "labels"), CrossCameraSampler(batch_size, instances)
        self.cameras = torch.zeros_like(self.labels) if cameras is None else integers(cameras, "cameras", len(labels))
        super().__init__(steps or max(1, int((self.labels >= 0).sum()) // batch_size), seed)

    def _draw(self, rng: np.random.Generator) -> Tensor:
        return self.sampler(self.labels, self.cameras, self.steps, rng)


class PairedBatchSampler(_Batches):
    """Yields batches of visible images, followed by as many infrared images of the same classes.

    The indices are those of `ConcatDataset([visible, infrared])`.
    """

    def __init__(
        self,
        visible_labels: Integers,
        infrared_labels: Integers,
        *,
        classes: int = 4,
        instances: int = 8,
        steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        """By default, a pass has about as many images of each modality as the larger one has."""
        _require_positive(classes=classes, instances=instances, steps=steps)
        self.labels = integers(visible_labels, "visible_labels"), integers(infrared_labels, "infrared_labels")
        self.sampler = PairedSampler(classes, instances)
        super().__init__(steps or max(1, max(map(len, self.labels)) // self.sampler.batch_size), seed)

    def _draw(self, rng: np.random.Generator) -> Tensor:
        pairs = self.sampler(*self.labels, self.steps, rng)
        return torch.cat([pairs.visible, len(self.labels[0]) + pairs.infrared], dim=1)


def _require_positive(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and count < 1:
            raise UsageError(f"{name} must be at least 1, not {count}.")
