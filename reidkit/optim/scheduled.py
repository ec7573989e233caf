"""An optimiser at work in one stage. Its rates and state are device tensors, so a CUDA graph can replay its step."""

import math

import torch
from torch import Tensor, nn

from reidkit.errors import UsageError
from reidkit.models import Encoder
from reidkit.optim.groups import parameter_groups
from reidkit.optim.optimizers import Optimizer
from reidkit.optim.scaling import LossScale


class ScheduledOptimizer:
    """Trains all of a module's trainable parameters, as the options say, over a stage of `epochs`.

    If the module has an encoder that trains in float16, the loss is scaled, and a step that overflows is skipped.
    """

    def __init__(self, options: Optimizer, module: nn.Module, device: torch.device, epochs: float = math.inf) -> None:
        self.options, self.epochs = options, epochs
        self.parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        if not self.parameters:
            raise UsageError("This stage has no parameter left to train. Lower its optimizer.frozen_layers.")
        groups = [group | {"lr": torch.zeros((), device=device)} for group in parameter_groups(module, options)]
        self.torch = options.build(groups, device)
        # torch would make these at its first step. Made now, they can be restored and reset in place.
        for value in self.parameters.values():
            self.torch.state[value] = options.initial_state(value)
        types = {each.training_type for each in module.modules() if isinstance(each, Encoder) and each.bf16}
        self.scale = LossScale(device) if torch.float16 in types else None

    def begin_epoch(self, epoch: int, *, afresh: bool = False) -> None:
        """Set the epoch's learning rates and, if `afresh`, forget the momentum."""
        for value in self.parameters.values() if afresh else ():
            for key, tensor in self.options.initial_state(value).items():
                self.torch.state[value][key].copy_(tensor)
        for group in self.torch.param_groups:
            group["lr"].fill_(self.options.rate(epoch, self.epochs) * group["factor"])

    def backward(self, loss: Tensor) -> None:
        """Compute the loss's gradients, which stay scaled until `step`."""
        (loss if self.scale is None else loss * self.scale.value).backward()

    def step(self) -> None:
        """Clip the gradients if the options say so, apply them and clear them."""
        values = list(self.parameters.values())
        if self.scale is not None:
            overflow = self.scale.unscale_([each.grad for each in values if each.grad is not None])
        if self.options.clip_norm is not None:
            nn.utils.clip_grad_norm_(values, self.options.clip_norm)
        if self.scale is None:
            self.torch.step()
        else:
            self.scale.step(self.torch, overflow, [*values, *self._moments().values()])
        self.torch.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint must hold, under their parameters' names."""
        return self._moments() | (self.scale.state() if self.scale else {})

    def _moments(self) -> dict[str, Tensor]:
        return {
            f"{name}.{key}": tensor
            for name, value in self.parameters.items()
            for key, tensor in self.torch.state[value].items()
        }
