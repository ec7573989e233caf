"""Batch norm over consecutive slices of the batch, as if each slice were on its own GPU."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from reidkit.models.heads import ModalityCentring
from reidkit.utils.distributed import World

KNOWN_LAYERS = ("BatchNorm1d", "BatchNorm2d", "BatchNormAct2d")
"""Other subclasses may compute anything, so they are left alone."""
REDUCTIONS = [False, True, True]
"""Asks batch norm's backward kernel for the gradients of the weight and the bias alone."""


@dataclass
class Grouping:
    """The slices of the current batch. All the layers that see that batch share it."""

    sizes: Sequence[int] = ()
    source: bool = False
    """Whether the batch comes from a source set."""
    world: World | None = None
    """The processes that hold the other parts of each slice, if there are any."""


class GroupedBatchNorm(nn.Module):
    """Takes over a batch-norm layer. As under DataParallel, the first group alone sets the running statistics."""

    def __init__(self, layer: nn.BatchNorm1d | nn.BatchNorm2d, grouping: Grouping) -> None:
        super().__init__()
        assert layer.running_mean is not None and layer.running_var is not None and layer.momentum is not None
        self.weight, self.bias = layer.weight, layer.bias
        self.running_mean, self.running_var = nn.Buffer(layer.running_mean), nn.Buffer(layer.running_var)
        self.momentum, self.eps, self.grouping = layer.momentum, layer.eps, grouping
        self.after = nn.Sequential(*layer.children())
        """timm's layers hold their activation."""
        self.source: GroupedBatchNorm | None = None
        self.frozen = False
        """Whether it uses and keeps its running statistics even in training mode."""

    def add_source_copy(self) -> None:
        self.source = copy.deepcopy(self, {id(self.grouping): self.grouping})

    def forward(self, inputs: Tensor) -> Tensor:
        layer = self.source if self.source is not None and self.grouping.source else self
        return self.after(layer._normalize_groups(inputs))

    def _normalize_groups(self, inputs: Tensor) -> Tensor:
        sizes = self.grouping.sizes
        if self.frozen:
            return F.batch_norm(inputs, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        if self.training and self.grouping.world:
            return _Shared.apply(inputs, self.weight, self.bias, self, list(sizes), self.grouping.world)
        if not self.training or len(sizes) < 2:
            return self._normalize(inputs, self.running_mean, self.running_var)
        first, *others = inputs.split(list(sizes))
        return torch.cat([self._normalize(first, self.running_mean, self.running_var), *map(self._normalize, others)])

    def _normalize(self, inputs: Tensor, mean: Tensor | None = None, variance: Tensor | None = None) -> Tensor:
        return F.batch_norm(inputs, mean, variance, self.weight, self.bias, self.training, self.momentum, self.eps)


class _Shared(torch.autograd.Function):
    """Batch norm of groups that span the processes, with one exchange each way for all the groups.

    torch's SyncBatchNorm has neither groups nor a CPU form, and makes the host wait in every layer. This takes the same
    steps with the fused batch-norm kernels that every device has, and like it keeps only the input for the gradient.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        layer: GroupedBatchNorm,
        sizes: list[int],
        world: World,
    ) -> Tensor:
        # Without running statistics in float32, a CPU would round these to the input's type.
        groups, spare = inputs.split(sizes), torch.empty_like(layer.running_mean)
        own = [each for group in groups for each in torch.batch_norm_update_stats(group, spare, spare, 1.0)]
        # Each group's mean, mean square and 1, times its count. In float64, the squares lose nothing.
        sums = F.pad(torch.stack(own).double().view(len(groups), 2, -1), (0, 0, 0, 1), value=1.0)
        sums[:, 1].addcmul_(sums[:, 0], sums[:, 0])
        torch._foreach_mul_(sums.unbind(), [group.numel() // group.shape[1] for group in groups])
        world.total_(sums)
        sums[:, :2].div_(sums[:, 2:])
        sums[:, 1].addcmul_(sums[:, 0], sums[:, 0], value=-1)
        means, variances, counts = sums.to(spare.dtype).unbind(dim=1)

        layer.running_mean.lerp_(means[0], layer.momentum)
        layer.running_var.lerp_(variances[0].addcdiv(variances[0], counts[0] - 1), layer.momentum)
        context.save_for_backward(inputs, weight, means, variances, counts)
        context.sizes, context.world, context.eps = sizes, world, layer.eps
        statistics = zip(groups, means, variances, strict=True)
        return _join([F.batch_norm(*each, weight, bias, eps=layer.eps) for each in statistics])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, means, variances, counts = context.saved_tensors
        groups, gradients, eps = inputs.split(context.sizes), gradient.split(context.sizes), context.eps
        inverses = (variances + eps).rsqrt_()
        scales = inverses if weight is None else inverses * weight
        # For each group, the sums of dy * normalised x and of dy, which are the weight's and the bias's gradients.
        own = [
            torch.ops.aten.native_batch_norm_backward(dy, x, scale, None, None, mean, inverse, True, eps, REDUCTIONS)
            for dy, x, scale, mean, inverse in zip(gradients, groups, scales, means, inverses, strict=True)
        ]
        sums = torch.stack([each[place] for place in (1, 2) for each in own]).view(2, len(groups), -1)
        affine = zip(sums.sum(dim=1), context.needs_input_grad[1:3], strict=True)
        context.world.total_(sums)
        # dx = scale * (dy - normalised x * mean(dy * normalised x) - mean(dy))
        slopes, shifts = sums.mul_(scales).div_(counts).neg_()
        results = [F.batch_norm(*each, eps=eps) for each in zip(groups, means, variances, slopes, shifts, strict=True)]
        for result, dy, scale in zip(results, gradients, scales, strict=True):
            result.addcmul_(dy, scale.view(-1, *[1] * (dy.ndim - 2)))
        return _join(results), *(each if needed else None for each, needed in affine), None, None, None


def _join(groups: list[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else torch.cat(groups)


def group_batch_norms(module: nn.Module, grouping: Grouping) -> None:
    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d) and type(child).__name__ in KNOWN_LAYERS:
            setattr(module, name, GroupedBatchNorm(child, grouping))
        else:
            group_batch_norms(child, grouping)


def neck(width: int, scale_deviation: float = 0.0) -> nn.BatchNorm1d:
    """Build a BNNeck: a batch norm of (N, width) features whose shift stays zero (Luo et al., CVPRW 2019)."""
    layer = nn.BatchNorm1d(width)
    nn.init.normal_(layer.weight, 1.0, scale_deviation)
    layer.bias.requires_grad_(False)
    return layer


def running_statistics(module: nn.Module) -> list[Tensor]:
    """The buffers that a forward pass in training mode moves."""
    layers = [each for each in module.modules() if isinstance(each, _BatchNorm | GroupedBatchNorm | ModalityCentring)]
    return [buffer for layer in layers for buffer in layer.buffers(recurse=False)]


@contextmanager
def statistics_kept(module: nn.Module) -> Iterator[None]:
    """Let passes in training mode use batch statistics, yet leave the running ones as they were."""
    saved = [(buffer, buffer.clone()) for buffer in running_statistics(module)]
    try:
        yield
    finally:
        for buffer, value in saved:
            buffer.copy_(value)
