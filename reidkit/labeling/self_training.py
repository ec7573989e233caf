"""The training that the core wraps around a plain labeler: Cluster Contrast (Dai et al., ACCV 2022)."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.augmentation import STANDARD_VIEW, View
from reidkit.data import ImageSet, Modality
from reidkit.inference import embed
from reidkit.labeling.plain import Labeler, call_labeler
from reidkit.labels import centroids, require_clusters
from reidkit.memories import ClusterMemory, UpdateRule
from reidkit.models import Architecture, Encoder
from reidkit.options import Fraction, Positive
from reidkit.samplers import CrossCameraSampler, Sampler
from reidkit.training import Batch, Draw, Method, Output, Plan, Procedure


@dataclass(frozen=True)
class MemoryOptions:
    temperature: Positive = 0.05
    momentum: Fraction = 0.1
    """The weight of the old value."""
    rule: UpdateRule = "each"


@dataclass(frozen=True, kw_only=True)
class SelfTraining(Procedure):
    model: Architecture = Architecture(pooling="learned_gem", bn_group_size=64)
    memory: MemoryOptions = MemoryOptions()
    sampler: Sampler = CrossCameraSampler(batch_size=256, instances=16)
    view: View = STANDARD_VIEW


class Spectrum(nn.Module):
    """One spectrum's images, with their clusters and the memory of those."""

    def __init__(self, images: ImageSet, width: int, memory: MemoryOptions) -> None:
        super().__init__()
        self.images = images
        self.labels = nn.Buffer(torch.full((len(images),), -1))
        # Every cluster has at least two images, which bounds their number.
        self.memory = ClusterMemory(len(images) // 2, width, **asdict(memory))


class ClusterContrast(Method):
    """Each epoch: label each spectrum, rebuild its memory from the centroids, and contrast images against it."""

    def __init__(
        self, options: SelfTraining, encoder: Encoder, images: Mapping[Modality, ImageSet], labeler: Labeler
    ) -> None:
        super().__init__(encoder, dict.fromkeys(images, 1.0))
        self.options, self.labeler = options, labeler
        self.spectra = {modality: Spectrum(each, encoder.width, options.memory) for modality, each in images.items()}
        for modality, spectrum in self.spectra.items():
            self.add_module(modality, spectrum)

    def relabel(self) -> None:
        for modality, spectrum in self.spectra.items():
            features = embed(self.encoder, spectrum.images, mirror=self.options.mirror)
            spectrum.labels.copy_(call_labeler(self.labeler, features, spectrum.images))
            require_clusters(spectrum.labels, modality)
            spectrum.memory.reset(centroids(features, spectrum.labels))

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        plan: dict[str, Draw] = {}
        for modality, spectrum in self.spectra.items():
            labels = spectrum.labels.cpu()
            indices = self.options.sampler(labels, spectrum.images.cameras, steps, rng)
            plan[modality] = Draw(spectrum.images, self.options.view, indices, labels[indices])
        return plan

    def forward(self, batch: Batch) -> Output:
        images = {modality: batch[modality].images for modality in self.spectra}
        embeddings = self.encoder(**images).embedding.split([len(each) for each in images.values()])
        features: dict[str, Tensor] = dict(zip(self.spectra, embeddings, strict=True))
        losses: dict[str, Tensor] = {
            modality: spectrum.memory(features[modality], batch[modality].labels)
            for modality, spectrum in self.spectra.items()
        }
        return Output(losses, features)

    def update(self, batch: Batch, output: Output) -> None:
        for modality, spectrum in self.spectra.items():
            spectrum.memory.update(output.features[modality], batch[modality].labels)

    def finish(self) -> None:
        self.relabel()

    def labels(self) -> Mapping[Modality, Tensor]:
        return {modality: spectrum.labels for modality, spectrum in self.spectra.items()}
