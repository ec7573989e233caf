"""All that a procedure can reach. It has images and cameras, and none of their identities."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from reidkit.data import ImageSet, Modality
from reidkit.models import Encoder
from reidkit.training.loop import Loop
from reidkit.training.method import Method
from reidkit.training.optimizer import Adam


class Source(NamedTuple):
    """A labelled visible set of other people, from which a labeler may learn."""

    images: ImageSet
    labels: Tensor


@dataclass(frozen=True)
class Stage:
    """For a further stage, such as pre-training, use `dataclasses.replace` to give it another name and length."""

    name: str
    optimizer: Adam
    epochs: int
    steps: int | None
    images: Callable[[Modality], ImageSet]
    """The training images of one spectrum, at the procedure's size."""
    encoder: Callable[..., Encoder]
    """A new encoder, with the run's starting weights or with those of a given file."""
    loop: Loop
    source: Source | None = None

    def fit(self, method: Method, *, default_steps: int | None = None) -> Method:
        steps = self.steps or default_steps
        assert steps, "a procedure whose `steps` is None must pass default_steps"
        self.loop.fit(self.name, method, self.optimizer, self.epochs, steps)
        return method
