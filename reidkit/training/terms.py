"""A method's loss terms, and what `method.losses` changes in them."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reidkit.errors import UsageError, suggest


class Term(NamedTuple):
    """One weighted term of a method's objective.

    `loss` maps (N, width) features or logits, and (N,) labels, to a scalar. It is None for a term that the method
    computes by itself. In a change that the config asks for, None leaves that field as the method has it.
    """

    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    weight: float | None = None


Terms = Mapping[str, Term | float]
"""Terms by name. A bare number is the weight of a term that the method computes by itself."""


class Labelled(NamedTuple):
    """Embeddings of shape (N, width), with (N,) labels that are equal just where two rows show one person."""

    features: Tensor
    labels: Tensor


class LossTerms(nn.Module):
    """Holds a method's losses, so that their own parameters are trained and checkpointed with it.

    `terms["identity"](logits, labels)` computes one term, unweighted, with whichever loss the config chose for it.
    """

    def __init__(self, terms: Terms) -> None:
        super().__init__()
        own = {name: term if isinstance(term, Term) else Term(None, term) for name, term in terms.items()}
        self.weights = {name: 1.0 if term.weight is None else term.weight for name, term in own.items()}
        self.losses = {name: term.loss for name, term in own.items() if term.loss is not None}
        self.replaced: list[str] = []
        self.added: list[str] = []

    def __getitem__(self, name: str) -> Callable[[Tensor, Tensor], Tensor]:
        return self.losses[name]

    def configure(self, changes: Mapping[str, Term], width: int, classes: int) -> None:
        """Apply the config's changes, and give each loss that has `build` the sizes of its parameters."""
        check_changes(changes, self.weights)
        for name, (loss, weight) in changes.items():
            if loss is not None:
                if name not in self.losses:
                    (self.replaced if name in self.weights else self.added).append(name)
                self.losses[name] = loss
            self.weights[name] = self.weights.get(name, 1.0) if weight is None else weight
        # Each stage trains its own copy. Terms that were given one loss go on sharing it.
        self.losses = copy.deepcopy(self.losses)
        distinct: dict[int, tuple[str, Any]] = {id(each): (name, each) for name, each in reversed(self.losses.items())}
        for name, each in distinct.values():
            if hasattr(each, "build"):
                each.build(width, classes)
            if isinstance(each, nn.Module):
                self.add_module(f"{name}_loss", each)

    def forward(self, own: Mapping[str, Tensor], groups: Mapping[str, Labelled]) -> dict[str, Tensor]:
        """Return the method's `own` terms with the replaced and the added ones, each a mean over the groups."""
        values = dict(own)
        for name in [*(each for each in self.replaced if each in own), *self.added]:
            if not groups:
                raise UsageError(
                    f"method.losses.{name} has no embeddings to work on. The method must pass a batch's parts to "
                    "its encoder as they are, or else define `embeddings(batch, output)`."
                )
            chosen = [groups[name]] if name in groups and name in self.replaced else groups.values()
            results = [self.losses[name](*group) for group in chosen]
            if not all(torch.is_tensor(each) and each.ndim == 0 for each in results):
                raise UsageError(f"The loss of method.losses.{name} must return a tensor with no dimensions.")
            values[name] = torch.stack(results).mean()
        return values


def check_changes(changes: Mapping[str, Term], own: Collection[str]) -> None:
    """Refuse a weight for a term that does not exist."""
    for name, change in changes.items():
        if change.loss is None and name not in own:
            raise UsageError(
                f"method.losses.{name} is none of this method's terms, and a further one needs "
                f"method.losses.{name}.name. {suggest(name, own)}"
            )
