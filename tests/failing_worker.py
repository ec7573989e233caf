"""A command whose second process fails in its second step, with waits that behave like NCCL's where gloo's give up."""

import itertools
import os
import sys

import torch.distributed as dist

from reidkit.cli import main
from reidkit.registry import Registry
from reidkit.training import Method
from support import TinyBackbone


def wait(*_):
    """For five minutes in C++, where Python handles no signal."""
    dist.HashStore().wait(["never set"])


def after_step(self, batch, steps=itertools.count(1)):
    if next(steps) == 2:
        if os.environ["RANK"] == "1":
            raise RuntimeError("the second process broke")
        wait()


if __name__ == "__main__":
    registry = Registry.discover()
    registry.add("backbone", "tiny", TinyBackbone)
    Registry.discover, Method.after_step, dist.destroy_process_group = lambda: registry, after_step, wait
    sys.exit(main())
