"""HCD's options and its training."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from reidkit.data import Modality
from reidkit.methods.hybrid_memory import HybridContrast, HybridTraining
from reidkit.models import Architecture
from reidkit.options import Count
from reidkit.samplers import CrossCameraSampler, Sampler, batch_size_of
from reidkit.training import Batch, Method, Plan, Stage
from reidkit_hcd.dynamics import Dynamics
from reidkit_hcd.sampler import LeastVisitedSampler

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class HCD(HybridTraining):
    """The labeler of HCD (Zheng et al., ICCV 2021).

    It clusters SpCL's hybrid memory once, and then splits and merges the clusters around each batch.
    """

    k1: Count = 20
    min_samples: Count = 3
    dynamics: Dynamics = Dynamics()
    model: Architecture = Architecture(pooling="learned_gem", bn_group_size=16)
    epochs: ClassVar[int] = 60

    def train(self, stage: Stage, modality: Modality) -> Method:
        return stage.fit(DynamicContrast(self, stage, modality))


class DynamicContrast(HybridContrast):
    """HCD's training, which keeps sub-clusters within the clusters and edits both after each step."""

    options: HCD

    def __init__(self, options: HCD, stage: Stage, modality: Modality) -> None:
        super().__init__(options, stage, modality)
        self.subclusters = nn.Buffer(self.memory.labels.clone())
        self.visits = nn.Buffer(torch.zeros(len(self.images), dtype=torch.long))
        self.frozen = True
        if type(options.sampler) is not CrossCameraSampler:
            logger.warning("HCD favours the images that were drawn least only with labeler.sampler=cross_camera.")

    def start(self) -> None:
        super().start()
        self.set_clusters(self.options.clusters(self.target_rows, self.options.eps))
        self.subclusters.copy_(self.memory.labels)

    def rounds(self, epoch: int, steps: int, rng: np.random.Generator) -> Iterator[Plan]:
        """The first epoch is one round on frozen labels. Later rounds are each about one pass over the clusters."""
        self.frozen, labels = epoch == 0, self.memory.labels[self.classes :]
        batch_size = batch_size_of(self.options.sampler, labels, self.images.cameras)
        instances = getattr(self.options.sampler, "instances", CrossCameraSampler.instances)
        while steps:
            sizes = labels.unique(return_counts=True)[1]
            one_pass = int(torch.where(sizes > 1, instances, 1).sum()) // batch_size + 1
            length = steps if self.frozen else min(steps, one_pass)
            plan = self.draw(self.sampler(), length, rng)
            self.visits.add_(plan["target"].indices.flatten().bincount(minlength=len(self.visits)).to(self.visits))
            steps -= length
            yield plan

    def sampler(self) -> Sampler:
        chosen = self.options.sampler
        if type(chosen) is not CrossCameraSampler:
            return chosen
        visits, subclusters = self.visits.cpu().numpy().copy(), self.subclusters[self.classes :].cpu().numpy()
        return LeastVisitedSampler(**asdict(chosen), visits=visits, subclusters=subclusters)

    def after_step(self, batch: Batch) -> None:
        if not self.frozen:
            banks = self.subclusters, self.memory.labels
            edited = self.options.dynamics.update(self.memory.bank, *banks, batch["target"].labels, self.classes)
            for bank, labels in zip(banks, edited, strict=True):
                bank.copy_(labels)
