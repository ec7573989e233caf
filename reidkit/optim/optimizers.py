"""Adam and its schedule, with the rates on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reidkit.models import Backbone
from reidkit.options import Fraction, Natural, Positive, Weight


@dataclass(frozen=True)
class Adam:
    """Adam with coupled weight decay. Epochs count from 0."""

    lr: Positive = 3.5e-4
    backbone_factor: Weight = 1.0
    """The backbone's share of the rate."""
    weight_decay: Weight = 5e-4
    warmup_epochs: Natural = 0
    """Epoch e of the warm-up has (e + 1) / warmup_epochs of the rate."""
    warmup_from: Fraction | None = None
    """If set, the warm-up instead rises from this share, and reaches the whole rate just after its last epoch."""
    milestones: tuple[Natural, ...] = (20, 40)
    """The epochs from which the rate is multiplied by `decay` once more."""
    decay: Fraction = 0.1

    def rate(self, epoch: int) -> float:
        if epoch >= self.warmup_epochs:
            warmth = 1.0
        elif self.warmup_from is None:
            warmth = (epoch + 1) / self.warmup_epochs
        else:
            warmth = self.warmup_from + (1 - self.warmup_from) * epoch / self.warmup_epochs
        return self.lr * warmth * self.decay ** sum(epoch >= milestone for milestone in self.milestones)


class ScheduledAdam:
    def __init__(self, options: Adam, module: nn.Module, device: torch.device) -> None:
        self.options = options
        self.parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        backbones = [part for part in module.modules() if isinstance(part, Backbone)]
        pretrained = {value for backbone in backbones for value in backbone.parameters()}
        groups = [
            {"params": members, "factor": factor, "lr": torch.zeros((), device=device)}
            for inside, factor in ((True, options.backbone_factor), (False, 1.0))
            if (members := [value for value in self.parameters.values() if (value in pretrained) == inside])
        ]
        self.adam = torch.optim.Adam(
            groups, weight_decay=options.weight_decay, fused=True, capturable=device.type == "cuda"
        )
        # Adam would make these at its first step. Made now, they can be restored and reset in place.
        for value in self.parameters.values():
            self.adam.state[value] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(value),
                "exp_avg_sq": torch.zeros_like(value),
            }

    def begin_epoch(self, epoch: int, *, afresh: bool = False) -> None:
        if afresh:
            for tensor in self.state().values():
                tensor.zero_()
        for group in self.adam.param_groups:
            group["lr"].fill_(self.options.rate(epoch) * group["factor"])

    def step(self) -> None:
        self.adam.step()
        self.adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, value in self.parameters.items()
            for key, tensor in self.adam.state[value].items()
        }
