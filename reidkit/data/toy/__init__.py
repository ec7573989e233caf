"""Drawn pedestrians in SYSU-MM01's layout, for trying reidkit without a licensed data set."""

from reidkit.data.toy.tree import Scale, Toy, write_toy

__all__ = ["Scale", "Toy", "write_toy"]
