"""All that a procedure can reach. It has images and cameras, and none of their identities."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from reidkit.data import ImageSet, Modality
from reidkit.models import Encoder
from reidkit.optim import Optimizer
from reidkit.training.method import Method


class Source(NamedTuple):
    """A labelled visible set of other people, from which a labeler may learn."""

    images: ImageSet
    labels: Tensor


class Trainer(Protocol):
    """What a procedure may ask of the training loop."""

    def fit(self, stage: str, method: Method, optimizer: Optimizer, epochs: int, steps: int) -> None: ...
    def replayable(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]: ...


@dataclass(frozen=True)
class Stage:
    """One stage of a run: its images, its optimiser and its length, and a way to build encoders and to train.

    For a further stage, such as pre-training, use `dataclasses.replace` to give it another name and length.
    """

    name: str
    optimizer: Optimizer
    epochs: int
    steps: int | None
    images: Callable[[Modality], ImageSet]
    """The training images of one modality, at the procedure's size."""
    encoder: Callable[..., Encoder]
    """A new encoder, with the run's starting weights or with those of a given file."""
    loop: Trainer
    source: Source | None = None

    def __post_init__(self) -> None:
        # The loop's observer and the run behind these callables know the identities, so only the calls are kept.
        loop = SimpleNamespace(fit=_sealed(self.loop.fit), replayable=_sealed(self.loop.replayable))
        for name, value in {"images": _sealed(self.images), "encoder": _sealed(self.encoder), "loop": loop}.items():
            object.__setattr__(self, name, value)

    def fit(self, method: Method, *, default_steps: int | None = None) -> Method:
        """Train the method for the stage's length, or resume it from its checkpoint, and return it."""
        steps = self.steps or default_steps
        assert steps, "a procedure whose `steps` is None must pass default_steps"
        self.loop.fit(self.name, method, self.optimizer, self.epochs, steps)
        return method


def _sealed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same call, without the attributes by which a partial or a bound method leads to its owner."""
    return lambda *arguments, **options: function(*arguments, **options)
