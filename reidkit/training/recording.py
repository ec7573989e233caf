"""A CUDA graph's rules, kept on a CPU."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten


class Call(NamedTuple):
    kernel: Any
    arguments: tuple[Any, dict[str, Any]]
    result: Any


class Recording(TorchDispatchMode):
    """The kernels of one call of a function. An AssertionError stops one that would read a value back to the host."""

    def __init__(self, function: Callable[[Any], Tensor], inputs: Any) -> None:
        super().__init__()
        self.inputs = inputs
        self.calls: list[Call] = []
        with _NoCopies(), self:
            self.output = function(inputs)

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(kernel.tags))
        if kernel in (aten.index.Tensor, aten.index_put_.default):
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads:
            raise _host_read(kernel)
        result = kernel(*args, **(kwargs or {}))
        if kernel.namespace == "aten":
            self.calls.append(Call(kernel, (args, kwargs or {}), result))
        return result

    @torch.no_grad()
    def replay(self, inputs: Any) -> Tensor:
        """Run the same kernels on the same tensors, with new inputs and none of the function's Python."""
        fresh = dict(zip(map(id, tree_leaves(self.inputs)), tree_leaves(inputs), strict=True))
        for kernel, arguments, result in self.calls:
            args, kwargs = tree_map(lambda value: fresh.get(id(value), value), arguments)
            fresh.update(zip(map(id, _tensors(result)), _tensors(kernel(*args, **kwargs)), strict=True))
        return fresh[id(self.output)]

    def outline(self) -> Iterator[str]:
        """Yield each kernel with its shapes and plain arguments, all of which a replay repeats."""
        for kernel, arguments, _ in self.calls:
            # This kernel brings in a tensor that was made of Python's numbers.
            show = Tensor.tolist if kernel is aten.lift_fresh.default else Tensor.size
            yield f"{kernel}{[show(each) if torch.is_tensor(each) else each for each in tree_leaves(arguments)]}"

    def state(self) -> Iterator[Tensor]:
        """Yield the tensors that the call neither was given nor made, which a replay finds at the same addresses."""
        own = {each.untyped_storage().data_ptr() for each in _tensors(self.inputs)}
        for kernel, arguments, result in self.calls:
            used = [] if kernel is aten.lift_fresh.default else _tensors(arguments)
            yield from (each for each in used if each.untyped_storage().data_ptr() not in own)
            own |= {each.untyped_storage().data_ptr() for each in _tensors(result)}


class _NoCopies(TorchFunctionMode):
    """On a CPU these run no kernel, so they are caught a level above."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__):
            raise _host_read(f"Tensor.{function.__name__}")
        return function(*args, **(kwargs or {}))


def _host_read(name: object) -> AssertionError:
    return AssertionError(f"{name} reads a value back to the host. Use a mask and torch.where, or move it to `plan`.")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]
