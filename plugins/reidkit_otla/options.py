"""OTLA's options. The defaults are those of the released code on SYSU-MM01."""

from dataclasses import asdict, dataclass
from typing import ClassVar, Literal

from reidkit.augmentation import Erase, Flip, Grayscale, Normalize, View
from reidkit.data.decoding import Interpolation
from reidkit.losses import CrossEntropy, Loss, Triplet
from reidkit.models import Architecture
from reidkit.options import Count, Fraction, Size, Weight
from reidkit.samplers import PairedSampler, Sampler
from reidkit.training import Adam, Procedure, Term, Terms

ERASE = Erase(area=(0.02, 0.33), aspect=(0.3, 3.3), log_aspect=True, fill=(0.0, 0.0, 0.0))


@dataclass(frozen=True)
class LossWeights:
    """The weight of each of OTLA's loss terms."""

    visible_identity: Weight = 1.0
    visible_metric: Weight = 1.0
    infrared_identity: Weight = 0.1
    infrared_metric: Weight = 0.5
    modality: Weight = 1.0
    visible_alignment: Weight = 0.1
    infrared_alignment: Weight = 0.5


@dataclass(frozen=True)
class ModalityOptions:
    """The options of the modality classifier. The supplement's has hidden_width 1024 and per_class outputs."""

    hidden_width: Count | None = None
    """By default, half the input."""
    outputs: Literal["one", "per_class"] = "one"
    dropout: Fraction = 0.5
    batch_norm: bool = True
    reversal_rate: Weight = 1.0
    """How much the reversal's counter grows each step."""


@dataclass(frozen=True, kw_only=True)
class OtlaOptions(Procedure):
    """The options of OTLA's cross-modality stage (Wang et al., ECCV 2022)."""

    size: Size = (288, 144)
    interpolation: Interpolation = "lanczos"
    model: Architecture = Architecture(neck_deviation=0.01)
    optimizer: Adam = Adam(lr=3.5e-3, backbone_factor=0.1, warmup_epochs=10, milestones=(20, 50))
    sampler: Sampler = PairedSampler(classes=4, instances=8)
    passes: Count = 1
    """An epoch is this many passes over the larger modality, without its outliers, unless train.steps is set."""
    order: Literal["draw_first", "assign_first"] = "draw_first"
    """The released code draws an epoch's batches before it assigns, so labels take effect one epoch late."""
    identity_loss: Loss = CrossEntropy()
    metric_loss: Loss = Triplet()
    weights: LossWeights = LossWeights()
    modality_classifier: ModalityOptions = ModalityOptions()
    visible_view: View = (Grayscale(), Flip(), Normalize(), ERASE)
    infrared_view: View = (Flip(), Normalize(), ERASE)

    epochs: ClassVar[int] = 81
    steps: ClassVar[None] = None

    def loss_terms(self) -> Terms:
        losses = {"identity": self.identity_loss, "metric": self.metric_loss}
        return {name: Term(losses.get(name.split("_")[-1]), weight) for name, weight in asdict(self.weights).items()}
