"""Counting memory with fake tensors, which have shapes and types and no contents."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tally(TorchDispatchMode):
    """Follows the bytes of the tensors that are made while it is active."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.now = self.peak = 0
        self.random = False
        """Whether any kernel drew random numbers."""

    def __torch_dispatch__(self, kernel: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = kernel(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in kernel.tags:
            # Attention has this tag even with no dropout.
            names = [each.name for each in kernel._schema.arguments]
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            self.random |= "dropout_p" not in names or bool(given.get("dropout_p"))
        if any(each.alias_info for each in kernel._schema.returns):
            return result
        for storage in [each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)]:
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


@contextmanager
def faked(module: nn.Module) -> Iterator[None]:
    """Replace the module's tensors by fake ones for good, and make all new tensors fake meanwhile.

    They claim to be on the CPU, since autocast passes over the meta device and autograd wants a real GPU.
    """
    with FakeTensorMode(allow_non_fake_inputs=True):
        for layer in module.modules():
            for name, old in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
                new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
                setattr(layer, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
        yield
