"""The optimisers that a config can name."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from reidkit.optim.schedules import Schedule, StepSchedule
from reidkit.options import Fraction, Kind, Natural, Positive, Weight

Groups = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """The options that every optimiser has, and that a change of `optimizer.name` keeps.

    A plugin's optimiser subclasses this as a frozen dataclass, and defines `build` and `initial_state`.
    """

    lr: Positive = 3.5e-4
    backbone_factor: Weight = 1.0
    """The backbone's learning rate is `lr` times this."""
    layer_decay: Fraction = 1.0
    """Each layer of the backbone has this share of the next one's learning rate (Bao et al., BEiT, ICLR 2022)."""
    schedule: Schedule = StepSchedule()
    warmup_epochs: Natural = 0
    """Epoch e of the warm-up has (e + 1) / warmup_epochs of the learning rate."""
    warmup_from: Fraction | None = None
    """If set, the warm-up instead rises from this share, and reaches the whole rate just after its last epoch."""
    milestones: tuple[Natural, ...] = (20, 40)
    """Under the step schedule, the learning rate is multiplied by `decay` once more from each of these epochs."""
    decay: Fraction = 0.1
    decay_norms_and_biases: bool = True
    """Whether weight decay also reaches norms, biases, class tokens and position embeddings."""
    frozen_layers: Natural = 0
    """This many of the backbone's first layers, counting the stem, keep their weights and statistics."""
    frozen_batch_norm: bool = False
    """Whether the backbone's batch norms use and keep their running statistics. Their scales still learn."""
    clip_norm: Positive | None = None
    """If set, the gradient of all parameters together is scaled down to at most this Euclidean norm."""

    kind: ClassVar[Kind] = Kind("optimizer")

    def rate(self, epoch: int, epochs: float = math.inf) -> float:
        """Return the learning rate of an epoch, counted from 0, in a stage of `epochs`."""
        if epoch >= self.warmup_epochs:
            warmth = 1.0
        elif self.warmup_from is None:
            warmth = (epoch + 1) / self.warmup_epochs
        else:
            warmth = self.warmup_from + (1 - self.warmup_from) * epoch / self.warmup_epochs
        return self.lr * warmth * self.schedule(epoch, epochs, self)

    def build(self, groups: Groups, device: torch.device) -> torch.optim.Optimizer:
        """Return the torch optimiser. Each group's `lr` is a tensor on the device, which is refilled each epoch."""
        raise NotImplementedError

    def initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return all the state that the torch optimiser would make for a parameter at its first step."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, ICLR 2015), with the weight decay added to the gradient."""

    weight_decay: Weight = 5e-4

    def build(self, groups: Groups, device: torch.device) -> torch.optim.Optimizer:
        return torch.optim.Adam(groups, weight_decay=self.weight_decay, fused=True, capturable=device.type == "cuda")

    def initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return _moments(parameter)


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, ICLR 2019)."""

    weight_decay: Weight = 0.05

    def build(self, groups: Groups, device: torch.device) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, weight_decay=self.weight_decay, fused=True, capturable=device.type == "cuda")

    def initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return _moments(parameter)


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """Stochastic gradient descent with momentum."""

    weight_decay: Weight = 5e-4
    momentum: Fraction = 0.9
    nesterov: bool = True
    """Whether the momentum is Nesterov's, as in AGW's code."""

    def build(self, groups: Groups, device: torch.device) -> torch.optim.Optimizer:
        nesterov = self.nesterov and self.momentum > 0
        return torch.optim.SGD(
            groups, momentum=self.momentum, weight_decay=self.weight_decay, nesterov=nesterov, fused=True
        )

    def initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(parameter)} if self.momentum else {}


def _moments(parameter: Tensor) -> dict[str, Tensor]:
    step = torch.zeros((), device=parameter.device)
    return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
