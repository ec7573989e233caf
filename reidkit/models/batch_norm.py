"""Batch norm over consecutive slices of the batch, as if each slice were on its own GPU."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from reidkit.models.heads import ModalityCentring
from reidkit.utils.distributed import World

KNOWN_LAYERS = ("BatchNorm1d", "BatchNorm2d", "BatchNormAct2d")
"""Other subclasses may compute anything, so they are left alone."""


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
            return self._normalize_together(inputs, self.grouping.world)
        if not self.training or len(sizes) < 2:
            return self._normalize(inputs, self.running_mean, self.running_var)
        first, *others = inputs.split(list(sizes))
        return torch.cat([self._normalize(first, self.running_mean, self.running_var), *map(self._normalize, others)])

    def _normalize_together(self, inputs: Tensor, world: World) -> Tensor:
        """torch's SyncBatchNorm has neither groups nor a CPU form."""
        groups, axes, sums = inputs.float().split(list(self.grouping.sizes)), [0, *range(2, inputs.ndim)], []
        for group in groups:
            variance, mean = (each.double() for each in torch.var_mean(group, axes, correction=0))
            sums.append(torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * (group.numel() // len(mean)))
        count, total, squares = world.total(torch.stack(sums)).unbind(dim=1)
        mean = total / count
        variance = (squares / count - mean**2).clamp(min=0)
        with torch.no_grad():
            self.running_mean.lerp_(mean[0].float(), self.momentum)
            self.running_var.lerp_((variance * count / (count - 1))[0].float(), self.momentum)
        scale = (variance + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        shift = (0 if self.bias is None else self.bias) - mean * scale
        shifts, scales = (each.float().view(*each.shape, *[1] * (inputs.ndim - 2)) for each in (shift, scale))
        return torch.cat(list(map(torch.addcmul, shifts, groups, scales))).to(inputs.dtype)

    def _normalize(self, inputs: Tensor, mean: Tensor | None = None, variance: Tensor | None = None) -> Tensor:
        return F.batch_norm(inputs, mean, variance, self.weight, self.bias, self.training, self.momentum, self.eps)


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
