"""The options of a training procedure. A subclass overrides the defaults with its paper's, and adds its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from reidkit.data import Modality, Preprocessing
from reidkit.data.decoding import Interpolation
from reidkit.models import Architecture
from reidkit.optim import Adam, Optimizer
from reidkit.options import Size
from reidkit.training.method import Method
from reidkit.training.terms import Terms

if TYPE_CHECKING:
    from reidkit.training.stage import Stage


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """The options that every stage has. Each field is a key of the stage's section in the config."""

    size: Size = (256, 128)
    interpolation: Interpolation = "bicubic"
    test_interpolation: Interpolation | None = None
    """If set, test images and the saved model are resized in this way, and not as in training and clustering."""
    mirror: bool = False
    """Whether an embedding is the mean of an image's and its reflection's."""
    model: Architecture = Architecture()
    optimizer: Optimizer = Adam()

    # The config keeps a stage's length outside its procedure, so that it survives a change of name.
    epochs: ClassVar[int] = 50
    steps: ClassVar[int | None] = 200
    """The steps in an epoch. None leaves their number to the method's `default_steps`."""
    modalities: ClassVar[tuple[Modality, ...]] = ("visible",)
    """In a method's options, these are the modalities that the labeling stage gives pseudo-labels."""

    def loss_terms(self) -> Terms:
        """Return the method's own terms. Naming them here lets `method.losses` be checked before any work."""
        return {}

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, self.interpolation)

    @property
    def test_preprocessing(self) -> Preprocessing:
        return Preprocessing(self.size, self.test_interpolation or self.interpolation)


@dataclass(frozen=True, kw_only=True)
class TrainedLabeler(Procedure):
    """A labeler that is a training procedure of its own."""

    def check_source(self, given: bool) -> None:
        """Raise ValueError if the labeler cannot work with, or without, a source set."""
        if given:
            raise ValueError("it takes no source set. Unset source.name.")

    def train(self, stage: "Stage", modality: Modality) -> Method:
        """Fit one or more methods on one modality, and return the one that holds the final labels."""
        raise NotImplementedError
