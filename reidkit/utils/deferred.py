"""A batch of images that is made only as far as it is read."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Rows = tuple[int, ...]
"""Row numbers, in rising order."""
DESCRIBING = {Tensor.__len__, Tensor.size, Tensor.dim} | {
    getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")
}
"""The functions that need no values."""
_eager: Any = torch._disable_dynamo
"""Keeps a compiled step from tracing the transforms. `torch.compiler.disable` would load the compiler on import."""


class Deferred(Tensor):
    """A channels-last (N, C, H, W) tensor whose rows `make` computes on demand, alike each time.

    Joining such tensors computes nothing, and `take` computes only its rows. Any other use computes all the rows,
    and from then on works on those, so code that has never heard of this class gets what a plain tensor would give.
    """

    make: Callable[[Rows], Tensor]
    whole: Tensor | None

    def __new__(cls, shape: Sequence[int], device: torch.device, make: Callable[[Rows], Tensor]) -> "Deferred":
        strides = torch.empty(shape, device="meta", memory_format=torch.channels_last).stride()
        tensor = Tensor._make_wrapper_subclass(cls, shape, strides=strides, device=device)
        tensor.make, tensor.whole = make, None
        return tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.cat and (joined := _joined(*args, **kwargs or {})) is not None:
            return joined
        if args and _waits(args[0]):
            if function in DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs or {})
            if function is Tensor.contiguous and kwargs == {"memory_format": torch.channels_last}:
                return args[0]
        return _on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(kernel, args, kwargs)


@_eager
def take(tensor: Tensor, stretches: Sequence[range]) -> Tensor:
    """Return these rising stretches of rows, joined."""
    if isinstance(tensor, Deferred) and tensor.whole is None:
        return tensor.make(tuple(row for stretch in stretches for row in stretch))
    return torch.cat([tensor[stretch.start : stretch.stop] for stretch in stretches])


def _waits(tensor: object) -> bool:
    return isinstance(tensor, Deferred) and tensor.whole is None


@_eager
def _on_values(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    def values(tensor: Deferred) -> Tensor:
        if tensor.whole is None:
            tensor.whole = tensor.make(tuple(range(len(tensor))))
        return tensor.whole

    args, kwargs = tree_map_only(Deferred, values, (args, kwargs or {}))
    return function(*args, **kwargs)


@_eager
def _joined(tensors: Sequence[Any], dim: int = 0, **others: Any) -> Deferred | None:
    """What `torch.cat` gives, if that can wait too."""
    if dim != 0 or others or not all(map(_waits, tensors)) or len({each.shape[1:] for each in tensors}) > 1:
        return None
    starts, makers = [0, *accumulate(map(len, tensors))], [each.make for each in tensors]

    def make(rows: Rows) -> Tensor:
        owned = (tuple(row - start for row in rows if start <= row < stop) for start, stop in pairwise(starts))
        return torch.cat([maker(own) for maker, own in zip(makers, owned, strict=True) if own])

    return Deferred((starts[-1], *tensors[0].shape[1:]), tensors[0].device, make)
