"""One optimisation step."""

from functools import partial

import torch
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.models.batch_norm import running_statistics
from reidkit.optim import ScheduledOptimizer
from reidkit.training.method import Batch, Method
from reidkit.utils.distributed import current_world


class Step:
    def __init__(self, method: Method, optimizer: ScheduledOptimizer, *, compiled: bool = False) -> None:
        self.method, self.optimizer = method, optimizer
        self.substeps = [(method.objective(forward), update) for forward, update in method.substeps()]
        if compiled:
            # Earlier stages' entries count towards the limit after which torch stops compiling a function.
            torch.compiler.reset()
            # With torch's own random numbers, the step can be compared with the eager one.
            compile_ = partial(torch.compile, dynamic=False, options={"fallback_random": True})
            self.substeps = [(compile_(forward), update) for forward, update in self.substeps]
        self.world = current_world()
        self.averages = [each for each in running_statistics(method) if each.is_floating_point()]
        self.names: list[str] = []
        """These name the values that a call returns."""

    def __call__(self, batch: Batch) -> Tensor:
        """Train on one batch. The loss terms, their total and the statistics come back, still on the device."""
        weights = dict(zip(self.method.terms.weights, self.method.loss_weights, strict=True))
        terms: dict[str, Tensor] = {}
        statistics: dict[str, Tensor] = {}
        totals = []
        for forward, update in self.substeps:
            output = forward(batch)
            if unknown := output.losses.keys() - weights.keys():
                raise UsageError(f"The method returns the loss '{min(unknown)}', and its terms are {list(weights)}.")
            losses = torch.stack(list(output.losses.values()))
            totals.append((losses * torch.stack([weights[name] for name in output.losses])).sum())
            self.optimizer.backward(totals[-1])
            if self.world.size > 1:
                gradients = [value.grad for value in self.optimizer.parameters.values() if value.grad is not None]
                self.world.average_(gradients)
                # The main process holds the first batch-norm group, which alone sets the running statistics.
                self.world.broadcast_together_(self.averages)
            self.optimizer.step()
            with torch.no_grad():
                update(batch, output)
            for name, loss in output.losses.items():
                key = f"loss/{name}"
                terms[key] = terms[key] + loss if key in terms else loss
            statistics.update(output.statistics)
        with torch.no_grad():
            values = {**terms, "loss": torch.stack(totals).sum(), **statistics}
            self.names = list(values)
            return torch.stack(list(values.values()))
