"""SpCL's options and its relabelling."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from reidkit.data import Modality
from reidkit.methods.hybrid_memory import HybridContrast, HybridTraining
from reidkit.options import Fraction
from reidkit.training import Method, Plan, Stage
from reidkit_spcl.self_paced import reliability


@dataclass(frozen=True, kw_only=True)
class SpCL(HybridTraining):
    """The labeler of SpCL (Ge et al., NeurIPS 2020).

    It trains against a hybrid memory of clusters and outliers, and keeps only the clusters that pass a self-paced
    filter.
    """

    eps_gap: Fraction = 0.02
    kept_share: Fraction = 0.9
    """This share of the first clusters is kept, which fixes the independence threshold for the whole run."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.eps_gap < self.eps < 1 - self.eps_gap:
            raise ValueError(f"eps ({self.eps}) plus or minus eps_gap ({self.eps_gap}) must lie between 0 and 1.")

    def train(self, stage: Stage, modality: Modality) -> Method:
        return stage.fit(SelfPacedContrast(self, stage, modality))


class SelfPacedContrast(HybridContrast):
    """SpCL's training, which clusters the memory's rows and filters the clusters before each epoch."""

    options: SpCL

    def __init__(self, options: SpCL, stage: Stage, modality: Modality) -> None:
        super().__init__(options, stage, modality)
        self.threshold = nn.Buffer(torch.tensor(-1.0))
        """Negative until the first clustering that finds a cluster."""

    def relabel(self) -> None:
        options = self.options
        graph = options.graph(self.target_rows, options.eps + options.eps_gap)
        scores = reliability(graph, eps=options.eps, eps_gap=options.eps_gap, min_samples=options.min_samples)
        if self.threshold < 0 and (threshold := scores.threshold(options.kept_share)) is not None:
            self.threshold.fill_(threshold)
        self.set_clusters(scores.labels(float(self.threshold)))

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        self.relabel()
        return self.draw(self.options.sampler, steps, rng)

    def finish(self) -> None:
        self.relabel()
