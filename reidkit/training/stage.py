"""All that a procedure can reach. It has images and cameras, and no identities."""

from collections.abc import Callable
from dataclasses import dataclass

from reidkit.data import ImageSet, Modality
from reidkit.models import Encoder
from reidkit.training.loop import Loop
from reidkit.training.method import Method
from reidkit.training.procedure import Procedure


@dataclass(frozen=True)
class Stage:
    name: str
    procedure: Procedure
    epochs: int
    steps: int | None
    images: Callable[[Modality], ImageSet]
    """The training images of one spectrum, at the procedure's size."""
    encoder: Callable[[], Encoder]
    """A new encoder with the starting weights."""
    loop: Loop

    def fit(self, method: Method, *, default_steps: int | None = None) -> Method:
        steps = self.steps or default_steps
        assert steps, "a procedure whose `steps` is None must pass default_steps"
        self.loop.fit(self.name, method, self.procedure.optimizer, self.epochs, steps)
        return method
