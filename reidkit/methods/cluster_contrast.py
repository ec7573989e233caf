"""The training that the core wraps around a plain labeler: Cluster Contrast (Dai et al., ACCV 2022)."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from reidkit.augmentation import STANDARD_VIEW, Flip, Jitter, Named, Normalize, PadCrop, View
from reidkit.data import MODALITIES, ImageSet, Modality
from reidkit.data.decoding import Interpolation
from reidkit.labeling.clusterers import FixedLabels, Labeler, Samples, call_labeler
from reidkit.labels import cluster_count, largest_clusters, renumber, require_clusters, unit_means
from reidkit.memories import ClusterMemory, UpdateRule, cluster_capacity
from reidkit.methods.features import training_features
from reidkit.models import Architecture, Encoder
from reidkit.options import Fraction, Positive, Size
from reidkit.samplers import CrossCameraSampler, Sampler, draw_images
from reidkit.training import Batch, Draw, Labelled, Method, Output, Plan, Procedure, Stage, Terms


@dataclass(frozen=True)
class MemoryOptions:
    """The options of a `ClusterMemory`."""

    temperature: Positive = 0.05
    momentum: Fraction = 0.1
    """This is the weight of a row's old value."""
    rule: UpdateRule = "each"


@dataclass(frozen=True, kw_only=True)
class SelfTraining(Procedure):
    """The options of `ClusterContrast`, with the defaults of its paper."""

    model: Architecture = Architecture(pooling="learned_gem", bn_group_size=64)
    memory: MemoryOptions = MemoryOptions()
    sampler: Sampler = CrossCameraSampler(batch_size=256, instances=16)
    view: View = STANDARD_VIEW

    def drawing(self, modality: Modality) -> tuple[Sampler, Sequence[View]]:
        """Return one modality's sampler, and the views in which each of its images is seen."""
        return self.sampler, [self.view]

    def method(self, stage: Stage, modalities: Sequence[Modality], labeler: Labeler) -> Method:
        return ClusterContrast(self, stage.encoder(), {each: stage.images(each) for each in modalities}, labeler)


def two_stream_view(*, jitter: bool, channels: str | None) -> View:
    """Return a view of ADCA and its successors. Their channel steps follow the normalisation."""
    steps = [PadCrop(), Flip(), *([Jitter()] if jitter else []), Normalize(), Named("channel_erase")]
    return (*steps, Named(channels)) if channels else tuple(steps)


@dataclass(frozen=True, kw_only=True)
class TwoStreamTraining(SelfTraining):
    """Trains both modalities in one network, with two views of each visible image (Yang et al., ADCA, ACM MM 2022)."""

    size: Size = (288, 144)
    test_interpolation: Interpolation | None = "lanczos"
    mirror: bool = True
    model: Architecture = Architecture(
        pooling="gem", neck_deviation=0.01, bn_group_size=128, two_stems=True, non_local=1
    )
    sampler: Sampler = CrossCameraSampler(batch_size=128, instances=16)
    infrared_sampler: Sampler = CrossCameraSampler(batch_size=256, instances=16)
    view: View = two_stream_view(jitter=False, channels=None)
    augmented_view: View = two_stream_view(jitter=True, channels="channel_exchange")
    infrared_view: View = two_stream_view(jitter=False, channels="adaptive_gray")
    modalities: ClassVar[tuple[Modality, ...]] = MODALITIES

    def loss_terms(self) -> Terms:
        return {"visible": 1.0, "infrared": 1.0}

    def drawing(self, modality: Modality) -> tuple[Sampler, Sequence[View]]:
        if modality == "visible":
            return self.sampler, [self.view, self.augmented_view]
        return self.infrared_sampler, [self.infrared_view]


class ModalityClusters(nn.Module):
    """One modality's images, with their clusters and the memory of those."""

    def __init__(self, images: ImageSet, width: int, memory: MemoryOptions, labeler: Labeler) -> None:
        super().__init__()
        self.images = images
        self.labels = nn.Buffer(torch.full((len(images),), -1))
        self.capacity = cluster_capacity(len(images))
        if isinstance(labeler, FixedLabels):  # Links refer to these labels, so all of them need a row.
            self.capacity = max(self.capacity, cluster_count(renumber(labeler.labels[images.modality])))
        # The last row is never in use, and stored checkpoints have it.
        self.memory = ClusterMemory(self.capacity + 1, width, **asdict(memory))

    def relabel(self, labeler: Labeler, features: Tensor, subset: Tensor | None = None) -> None:
        """Label the images, or only a subset of them, and rebuild the memory."""
        rows = slice(None) if subset is None else subset
        labels = call_labeler(labeler, features[rows], Samples(self.images.cameras[rows], self.images.modality))
        require_clusters(labels, self.images.modality)
        self.labels.fill_(-1)[rows] = largest_clusters(labels.to(self.labels.device), self.capacity)
        self.memory.reset(unit_means(features, self.labels))


class ClusterContrast(Method):
    """Each epoch it labels each modality, rebuilds its memory from the centroids, and contrasts images against that.

    It has one loss term for each modality, and any others that the options name are left to a subclass.
    """

    def __init__(
        self, options: SelfTraining, encoder: Encoder, images: Mapping[Modality, ImageSet], labeler: Labeler
    ) -> None:
        super().__init__(encoder, {**dict.fromkeys(map(str, images), 1.0), **options.loss_terms()})
        self.training_options, self.labeler = options, labeler
        self.modalities = {
            modality: ModalityClusters(each, encoder.width, options.memory, labeler)
            for modality, each in images.items()
        }
        for modality, stream in self.modalities.items():
            self.add_module(modality, stream)
        self.class_count = sum(len(each.memory.bank) for each in self.modalities.values())

    def extract(self) -> dict[Modality, Tensor]:
        """Return each modality's (images, width) unit embeddings, where `training_features` puts them."""
        mirror = self.training_options.mirror
        return {
            name: training_features(self.encoder, each.images, mirror=mirror) for name, each in self.modalities.items()
        }

    def relabel(self) -> dict[Modality, Tensor]:
        """Label each modality and rebuild its memory. Return the features that the labels were made from."""
        features = self.extract()
        for modality, stream in self.modalities.items():
            stream.relabel(self.labeler, features[modality])
        return features

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        return self.draw(self.labels(), steps, rng)

    def draw(self, labels: Mapping[Modality, Tensor], steps: int, rng: np.random.Generator, name: str = "own") -> Plan:
        """Plan an epoch's batches from these labels, with a part for each modality and view."""
        plan = {}
        for modality, stream in self.modalities.items():
            (sampler, views), known = self.training_options.drawing(modality), labels[modality].cpu()
            indices = draw_images(sampler, known, stream.images.cameras, steps, rng)
            for number, view in enumerate(views):
                plan[f"{name}/{modality}/{number}"] = Draw(stream.images, view, indices, known[indices])
        return plan

    def encode(self, batch: Batch, name: str = "own") -> dict[str, Labelled]:
        """Pass all the parts of one `draw` through the network together."""
        parts = {each: [batch[key] for key in batch if key.startswith(f"{name}/{each}/")] for each in self.modalities}
        images = {each: torch.cat([part.images for part in views]) for each, views in parts.items()}
        embeddings = self.encoder(**images).embedding.split([len(each) for each in images.values()])
        return {
            modality: Labelled(embedding, torch.cat([part.labels for part in views]))
            for (modality, views), embedding in zip(parts.items(), embeddings, strict=True)
        }

    def forward(self, batch: Batch) -> Output:
        encoded = self.encode(batch)
        return Output({str(name): each.memory(*encoded[name]) for name, each in self.modalities.items()}, encoded)

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        """Each modality is a group, since its clusters are its own. No two of them share a number."""
        groups, first = {}, 0
        for modality, stream in self.modalities.items():
            features, labels = output.features[modality]
            groups[str(modality)], first = Labelled(features, first + labels), first + len(stream.memory.bank)
        return groups

    def update(self, batch: Batch, output: Output) -> None:
        for modality, stream in self.modalities.items():
            stream.memory.update(*output.features[modality])

    def finish(self) -> None:
        self.relabel()

    def labels(self) -> Mapping[Modality, Tensor]:
        return {modality: stream.labels for modality, stream in self.modalities.items()}
