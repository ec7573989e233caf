"""How a batch is split among batch-norm groups, and to processes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.utils.deferred import take
from reidkit.utils.distributed import World

Shares = Sequence[list[int]]
"""For each modality's batch, how many of its images go to each group."""


def group_shares(sizes: Sequence[int], group_size: int) -> Shares:
    """An equal share of each batch, as on several GPUs."""
    groups = max(1, min(sum(sizes) // group_size, *sizes)) if group_size else 1
    return [_evenly(size, groups) for size in sizes]


def group_sizes(shares: Shares) -> list[int]:
    return [sum(group) for group in zip(*shares, strict=True)]


def interleave(batches: Sequence[Tensor], shares: Shares) -> Tensor:
    """Join the batches, group by group."""
    if len(batches) == 1:
        return batches[0]
    groups = zip(*(batch.split(share) for batch, share in zip(batches, shares, strict=True)), strict=True)
    return torch.cat([piece for group in groups for piece in group])


def spans_processes(shares: Shares, world: World) -> bool:
    """Whether the groups cannot go to the processes whole, so that their statistics must be exchanged."""
    return len(shares[0]) % world.size != 0


def own_part(batches: Sequence[Tensor], shares: Shares, world: World) -> tuple[list[Tensor], Shares]:
    """This process's rows of each batch, and their shares: some whole groups, or else a part of every group."""
    if not spans_processes(shares, world):
        own = world.share(len(shares[0]))
        pieces = [_stretches(share)[own.start : own.stop] for share in shares]
    elif (fewest := min(map(min, shares))) < world.size:
        raise UsageError(
            f"{world.size} processes cannot share a batch-norm group that has {fewest} images of one modality. "
            "Use fewer processes, or raise model.bn_group_size and the batch."
        )
    else:
        pieces = [
            [_stretches(_evenly(len(group), world.size), group.start)[world.rank] for group in _stretches(share)]
            for share in shares
        ]
    return list(map(take, batches, pieces)), [list(map(len, each)) for each in pieces]


def _stretches(sizes: Sequence[int], start: int = 0) -> list[range]:
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=start))]


def _evenly(count: int, parts: int) -> list[int]:
    return [count // parts + (part < count % parts) for part in range(parts)]
