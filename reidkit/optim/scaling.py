"""Loss scaling, which keeps small gradients from vanishing in float16 (Micikevicius et al., ICLR 2018)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

PREFIX = "loss_scale."
"""Of its tensors' names in a checkpoint."""
FIRST, LOWEST = 2.0**16, 2.0**-8
PATIENCE = 2000
"""The scale doubles after this many steps without an overflow, and halves at each one."""


class LossScale:
    """The rule of torch's `GradScaler`, with state that can be restored in place and is never read by the host."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), FIRST, device=device)
        self.good_steps = torch.zeros((), dtype=torch.int32, device=device)

    def unscale_(self, gradients: list[Tensor]) -> Tensor:
        """Divide the gradients by the scale, and return 1 if they have overflowed, or else 0."""
        overflow = torch.zeros_like(self.value)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, overflow, self.value.reciprocal())
        # At the lowest scale the fault is the network's. The step is taken, so that the run stops and does not idle.
        return overflow * (self.value > LOWEST)

    def step(self, optimizer: Any, overflow: Tensor, state: Sequence[Tensor]) -> None:
        """Take the torch optimiser's step unless there was an overflow. `state` is all that the step changes."""
        if getattr(optimizer, "_step_supports_amp_scaling", False):
            optimizer.grad_scale, optimizer.found_inf = None, overflow
            optimizer.step()
        else:
            # Only the fused optimisers can skip a step without the host's knowing, so another's is undone.
            before, undone = [each.detach().clone() for each in state], overflow > 0
            optimizer.step()
            for each, old in zip(state, before, strict=True):
                each.detach().copy_(old.where(undone.to(old.device), each.detach()))
        torch._amp_update_scale_(self.value, self.good_steps, overflow, 2.0, 0.5, PATIENCE)

    def state(self) -> dict[str, Tensor]:
        return {f"{PREFIX}value": self.value, f"{PREFIX}good_steps": self.good_steps}
