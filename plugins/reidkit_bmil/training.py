"""BMIL's two stages. The second adds a step on clusters that span both modalities."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit import UsageError
from reidkit.augmentation import View
from reidkit.clustering import dbscan
from reidkit.data import MODALITIES, Modality
from reidkit.labeling import DbscanOptions, FixedLabels, Labeler
from reidkit.labels import cluster_count, commonest, largest_clusters, renumber
from reidkit.memories import cluster_capacity, update_with_hardest
from reidkit.methods import Handover, Needs
from reidkit.methods.cluster_contrast import ClusterContrast, MemoryOptions, TwoStreamTraining, two_stream_view
from reidkit.models import Architecture, Encoder
from reidkit.options import Weight
from reidkit.samplers import CrossCameraSampler, Sampler, Several
from reidkit.training import Batch, Labelled, Method, Output, Plan, Stage, Substep, Terms
from reidkit_bmil.distance import balanced_graph
from reidkit_bmil.memory import PrototypeMemory


@dataclass(frozen=True, kw_only=True)
class TwoBankTraining(TwoStreamTraining):
    """The options of BMIL's first stage, which trains each modality against a mean bank and a hard bank."""

    model: Architecture = replace(TwoStreamTraining.model, bn_group_size=192)
    memory: MemoryOptions = MemoryOptions(rule="mean")
    infrared_sampler: Sampler = CrossCameraSampler(batch_size=128, instances=16)
    hinge: Weight = 0.2
    """The loss against the mean bank counts only above this."""
    halves: bool = True
    """Whether each epoch clusters a random half of the visible images, as on SYSU-MM01, which has twice as many."""

    def method(self, stage: Stage, modalities: Sequence[Modality], labeler: Labeler) -> Method:
        return TwoBankContrast(self, stage, stage.encoder(), labeler)


JITTERED: View = two_stream_view(jitter=True, channels="adaptive_gray")


class TwoBankContrast(ClusterContrast):
    """Cluster Contrast in which each cluster has a mean row and a hard row.

    A modality's loss is (hard + max(0, mean - hinge)) / 2, of its cross-entropies against the two banks.
    """

    def __init__(self, options: TwoBankTraining, stage: Stage, encoder: Encoder, labeler: Labeler) -> None:
        super().__init__(options, encoder, {each: stage.images(each) for each in MODALITIES}, labeler)
        self.hinge, self.halves = options.hinge, options.halves
        self.hard = {modality: copy.deepcopy(stream.memory) for modality, stream in self.modalities.items()}
        self.hard_banks = nn.ModuleList(self.hard.values())

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        features, count = self.extract(), len(self.modalities["visible"].images)
        own = spare = torch.arange(count)
        if self.halves:
            own, spare = (half.sort().values for half in torch.from_numpy(rng.permutation(count)).chunk(2))
        for modality, stream in self.modalities.items():
            whole = modality == "infrared" or isinstance(self.labeler, FixedLabels)
            stream.relabel(self.labeler, features[modality], None if whole else own)
            self.hard[modality].load_state_dict(stream.memory.state_dict())
        return {**self.draw(self.labels(), steps, rng), **self.plan_further(features, spare, steps, rng)}

    def plan_further(
        self, features: Mapping[Modality, Tensor], spare: Tensor, steps: int, rng: np.random.Generator
    ) -> Plan:
        return {}

    def forward(self, batch: Batch) -> Output:
        own = super().forward(batch)
        losses = {
            str(each): (self.hard[each](*own.features[each]) + F.relu(own.losses[each] - self.hinge)) / 2
            for each in MODALITIES
        }
        return Output(losses, own.features)

    def update(self, batch: Batch, output: Output) -> None:
        for modality, stream in self.modalities.items():
            update_with_hardest(stream.memory, self.hard[modality], *output.features[modality])


class BMIL(TwoBankContrast):
    """BMIL: clusters both modalities together, with balanced neighbours, so it needs no matching.

    Each iteration takes one step on each modality's own clusters, and one, with the term `global`, on the joint
    clusters (Wang et al., AAAI 2026).
    """

    @dataclass(frozen=True, kw_only=True)
    class Options(TwoBankTraining):
        clustering: DbscanOptions = DbscanOptions()
        candidates: Several = 50
        """This many prototypes compete for each sample."""
        global_weight: Weight = 1.0

        def loss_terms(self) -> Terms:
            return {**super().loss_terms(), "global": self.global_weight}

    needs = Needs(labeler_weights=True, relabels=True, self_training=TwoBankTraining(infrared_view=JITTERED))

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        encoder = handover.continued(stage.encoder())
        super().__init__(options, stage, encoder, handover.relabeler())
        self.clustering = options.clustering
        self.sizes = [len(stream.images) for stream in self.modalities.values()]
        self.global_labels = nn.Buffer(torch.full((sum(self.sizes),), -1))
        memory = {"temperature": options.memory.temperature, "momentum": options.memory.momentum}
        self.capacity = cluster_capacity(sum(self.sizes))
        self.prototypes = PrototypeMemory(self.capacity, encoder.width, **memory, candidates=options.candidates)
        self.own_classes = sum(len(each.memory.bank) for each in self.modalities.values())
        self.class_count = self.own_classes + self.capacity

    @property
    def joined(self) -> bool:
        return self.terms.weights["global"] > 0

    def plan_further(
        self, features: Mapping[Modality, Tensor], spare: Tensor, steps: int, rng: np.random.Generator
    ) -> Plan:
        if not self.joined:
            return {}
        if any(each.is_cpu for each in features.values()):  # One modality alone may be too large for the device.
            features = {modality: each.cpu() for modality, each in features.items()}
        options, (visible, infrared) = self.clustering, self.global_labels.fill_(-1).split(self.sizes)
        graph = balanced_graph(
            features["visible"][spare],
            features["infrared"],
            k1=options.k1,
            k2=options.k2,
            eps=options.eps,
            neighbours=options.neighbours,
        )
        found = renumber(dbscan(graph, eps=options.eps, min_samples=options.min_samples))
        found = largest_clusters(found.to(visible.device), self.capacity)
        visible[spare], infrared[:] = found.split([len(spare), len(infrared)])
        if cluster_count(found) < 2 or min(cluster_count(visible), cluster_count(infrared)) == 0:
            raise UsageError(
                f"Clustering both modalities together gave {cluster_count(found)} clusters, with "
                f"{int((found < 0).sum())} of {len(found)} images left out. Training needs at least 2, and images of "
                "both modalities in them. Change method.clustering.eps or method.clustering.k1."
            )
        self.prototypes.reset(torch.cat(list(features.values())), torch.cat([2 * visible, 2 * infrared + 1]))
        return self.draw({"visible": visible, "infrared": infrared}, steps, rng, "global")

    def substeps(self) -> Sequence[Substep]:
        return [*super().substeps(), *([Substep(self.forward_global, self.update_global)] if self.joined else [])]

    def forward_global(self, batch: Batch) -> Output:
        encoded = self.encode(batch, "global")
        return Output(
            {"global": (self.prototypes(*encoded["visible"]) + self.prototypes(*encoded["infrared"])) / 2}, encoded
        )

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        """In the global step a label means one person in both modalities, so they are one group."""
        if "global" not in output.losses:
            return super().embeddings(batch, output)
        features, clusters = (torch.cat(each) for each in zip(*output.features.values(), strict=True))
        return {"global": Labelled(features, self.own_classes + clusters)}

    def update_global(self, batch: Batch, output: Output) -> None:
        for offset, (features, clusters) in enumerate(output.features.values()):
            self.prototypes.update(features, 2 * clusters + offset)

    def links(self) -> Tensor | None:
        """Through the global clusters. With halves, their visible images have labels only after the last epoch."""
        visible, infrared = self.global_labels.split(self.sizes)
        classes = commonest(self.modalities["visible"].labels, visible, cluster_count(self.global_labels) + 1)
        return classes[infrared] if (classes >= 0).any() else None

    def notes(self) -> Mapping[str, float]:
        visible, infrared = (set(each.tolist()) - {-1} for each in self.global_labels.split(self.sizes))
        return {"global/clusters": len(visible | infrared), "global/mixed_clusters": len(visible & infrared)}
