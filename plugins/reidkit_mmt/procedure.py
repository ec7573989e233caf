"""MMT's options, and the order of its stages."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

from reidkit.augmentation import STANDARD_VIEW, Flip, Normalize, PadCrop, View
from reidkit.clustering import Variant
from reidkit.data import Modality
from reidkit.labeling import JaccardOptions
from reidkit.losses import CrossEntropy, Loss
from reidkit.models import Architecture, Encoder
from reidkit.options import Count, Fraction, Natural, Radius
from reidkit.samplers import CrossCameraSampler, Sampler
from reidkit.training import Adam, Method, Stage, TrainedLabeler
from reidkit_mmt.pretraining import SourceTraining
from reidkit_mmt.teaching import MutualTeaching


@dataclass(frozen=True)
class Pretraining:
    """The options of the supervised training on the source set, which gives MMT its two networks."""

    epochs: Natural = 80
    steps: Count = 100
    optimizer: Adam = Adam(warmup_epochs=10, warmup_from=0.01, milestones=(40, 70))
    view: View = (Flip(), PadCrop(), Normalize())


@dataclass(frozen=True, kw_only=True)
class MMT(TrainedLabeler, JaccardOptions):
    """The labeler of Mutual Mean-Teaching (Ge et al., ICLR 2020).

    Two networks are pre-trained on a source set, and then teach each other through their running averages.
    """

    k1: Count = 20
    eps: Radius | None = None
    """By default it is set once, from `pair_share`."""
    pair_share: Radius = 0.0016
    soft_identity: Fraction = 0.5
    soft_triplet: Fraction = 0.8
    teacher_momentum: Fraction = 0.999
    identity_loss: Loss = CrossEntropy(smoothing=0.1)
    pretraining: Pretraining = Pretraining()
    checkpoints: tuple[Path, Path] | None = None
    """Two models to start from, in place of pre-training."""
    model: Architecture = Architecture(bn_group_size=16, stem_relu=False)
    optimizer: Adam = Adam(milestones=())
    sampler: Sampler = CrossCameraSampler(batch_size=64, instances=4)
    view: View = STANDARD_VIEW
    variant: ClassVar[Variant] = "classic"
    epochs: ClassVar[int] = 40
    steps: ClassVar[int] = 400

    def __post_init__(self) -> None:
        super().__post_init__()
        for path in self.checkpoints or ():
            if not path.is_file():
                raise ValueError(f"checkpoints names {path}, which is not a file.")

    def check_source(self, given: bool) -> None:
        if given == (self.checkpoints is not None):
            raise ValueError("it starts from either a source set (source.name, source.root) or labeler.checkpoints.")

    def train(self, stage: Stage, modality: Modality) -> Method:
        if self.checkpoints:
            encoders = [stage.encoder(path) for path in self.checkpoints]
        else:
            encoders = [self._pretrain(stage, modality, number) for number in (1, 2)]
        return stage.fit(MutualTeaching(self, encoders, stage.images(modality)))

    def _pretrain(self, stage: Stage, modality: Modality, number: int) -> Encoder:
        length = self.pretraining
        # Its name gives each of the two its own seed.
        own = replace(
            stage,
            name=f"{stage.name}-source-{number}",
            optimizer=length.optimizer,
            epochs=length.epochs,
            steps=length.steps,
        )
        return own.fit(SourceTraining(self, own, modality)).encoder
