"""Fitting a recipe into a GPU's memory, from a count with fake tensors. It needs no GPU, no weights and no data."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from reidkit.augmentation import View
from reidkit.config import Experiment, Overrides, configure, read_layers, read_overrides
from reidkit.config.schema import options_of
from reidkit.data import MODALITIES, Dataset
from reidkit.errors import UsageError
from reidkit.labeling import LabelReader
from reidkit.memories import cluster_capacity
from reidkit.methods.cluster_contrast import SelfTraining
from reidkit.methods.features import DEVICE_ROWS
from reidkit.models import Encoder, GroupedBatchNorm
from reidkit.models.groups import group_shares, group_sizes
from reidkit.models.recomputing import Budget, Saving
from reidkit.registry import Registry
from reidkit.training import Procedure, TrainedLabeler
from reidkit.utils.distributed import alone, current_world

logger = logging.getLogger(__name__)

GB = 2**30
RESERVE = GB
"""For CUDA's own needs and cuDNN's workspaces, which no tensor shows."""
SLACK = 1.1
"""The allocator rounds its blocks, and leaves gaps between them."""
CAPTURED_SHARE = 0.8
"""A CUDA graph needs room beyond the count, since augmentation cannot borrow from its private pool."""
BATCH_COPIES = 4
"""Of a step's float images: as drawn, as augmented, as the graph's inputs and as joined."""
IDLE_NETWORKS = 4
"""The untrained network, the labeler's, a teacher or a kept copy, and the folded one."""
FEATURE_COPIES = 3
"""Of the training images' features: as embedded, as clustered and in memory banks."""
EMBEDDED = 256
"""The images that a GPU embeds at a time."""
BENCHMARK = (34_167, 10_578)
"""SYSU-MM01's training and test images, which stand in for a data set that is not at hand."""

Way = Literal["whole", "by_block", "embedding"]


@dataclass(frozen=True)
class StageFit:
    """How one stage runs. Sizes are in GB."""

    peak: float
    plain_peak: float
    """The peak if nothing were computed again."""
    saving: Saving
    budget: Budget


@dataclass(frozen=True)
class Fit:
    """How a recipe runs in `memory`. Sizes are in GB of 2**30 bytes, and are counted, not measured."""

    memory: float
    stages: Mapping[str, StageFit]
    """By their sections of the config, `labeler` and `method`."""
    images: float
    """The size of the decoded images."""

    @property
    def on_host(self) -> bool:
        """Whether the images stay on the host, which costs far less time than recomputing or going without a graph."""
        return max(stage.peak for stage in self.stages.values()) + self.images > CAPTURED_SHARE * self.memory

    def captures(self, stage: str) -> bool:
        """Whether a stage has room for a CUDA graph."""
        return self.stages[stage].peak <= CAPTURED_SHARE * self.memory

    @property
    def peak(self) -> float:
        """The most that the run holds on the device at once."""
        return max(stage.peak for stage in self.stages.values()) + (0 if self.on_host else self.images)

    @property
    def fits(self) -> bool:
        return self.peak <= self.memory

    @property
    def measures(self) -> list[str]:
        """What the run does to save memory, in words. It is empty if the run has room for everything."""
        words = {
            Saving(groups=True): "takes one batch-norm group at a time",
            Saving(blocks=True): "recomputes each block",
            Saving(groups=True, blocks=True): "takes one batch-norm group at a time and recomputes each block",
        }
        saved = [f"the {name} {words[stage.saving]}" for name, stage in self.stages.items() if any(stage.saving)]
        saved += [f"the {name} has no CUDA graph" for name in self.stages if not self.captures(name)]
        return [*saved, *(["images stay on the host"] if self.on_host else [])]


class Costs(NamedTuple):
    """An encoder's bytes for each image at the peak of a pass, and what else its count shows."""

    image: float
    weights: int
    width: int
    separable: bool


class Uncountable(UsageError):
    """The network cannot run on fake tensors, as when it branches on their values."""


def fit_recipe(
    recipe: str | Path,
    memory: float,
    overrides: Overrides = (),
    *,
    precision: str = "bf16",
    registry: Registry | None = None,
) -> Fit:
    """Count how a recipe would train on one GPU with `memory` GB, for a data set of SYSU-MM01's size.

    The result's `peak` is in GB, `fits` says whether that is within `memory`, and `measures` says what the run
    would do to save memory. A network is counted once in a process, so further recipes and sizes take little time.
    """
    layers = [*read_layers(recipe, lambda: BENCHMARK[0]), read_overrides(overrides)]
    # Any reader will do, since nothing is read, and the toy set's needs no folder.
    settings = {"device": "cpu", "precision": precision, "data.name": "toy"}
    if any("source" in layer.value for layer in layers):
        settings["source.name"] = "toy"
    return fit_experiment(configure([*layers, read_overrides(settings)], registry or Registry.discover()), memory)


def fit_experiment(
    experiment: Experiment, memory: float, training: int = BENCHMARK[0], test: int = BENCHMARK[1], processes: int = 1
) -> Fit:
    """The same for a configured run with this many training and test images, shared by this many processes."""
    procedures = _stages(experiment)
    stages = {name: _fit_stage(experiment, each, memory * GB, training, processes) for name, each in procedures.items()}
    sizes = [each.size for each in {each.preprocessing for each in procedures.values()}]
    pixels = training * sum(map(_area, sizes)) + test * _area(experiment.last_procedure.size)
    return Fit(memory, stages, 3 * pixels / GB)


def fit_run(experiment: Experiment, dataset: Dataset, source: Dataset | None) -> Fit | None:
    """Choose how a run saves memory and say so, or refuse it. There is no choice on a CPU with no `memory` set."""
    if (memory := experiment.config.memory or _free_memory(experiment.runtime.device)) is None:
        return None
    training = len(dataset.train) + (len(source.training("visible")) if source else 0)
    try:
        fit = fit_experiment(experiment, memory, training, len(set(dataset.test)), current_world().size)
    except Uncountable as error:
        logger.warning("%s So nothing is done to save memory.", error)
        return None
    if not fit.fits:
        raise UsageError(
            f"This recipe needs about {fit.peak:.1f} GB even with its activations recomputed, and has {memory:.1f} GB. "
            f"Try {'; or '.join(experiment.runtime.remedies())}. To start anyway, set memory={fit.peak + 0.1:.1f}."
        )
    measures = "; ".join(fit.measures) or "nothing is recomputed"
    logger.info("Memory: about %.1f of %.1f GB, by count; %s.", fit.peak, memory, measures)
    return fit


def step_images(experiment: Experiment, procedure: Procedure) -> tuple[list[int], int]:
    """Return the images of each modality in a stage's pass with gradients, and how many such passes a step keeps.

    A plugin's own batches may differ from this reading of its options. Its encoder goes by the batch that it gets.
    """

    def batch(sampler: object) -> int:
        return getattr(sampler, "batch_size", 64)

    if isinstance(procedure, SelfTraining):
        modalities = experiment.method.modalities if procedure is experiment.labeler_procedure else MODALITIES
        return [batch(sampler) * len(views) for sampler, views in map(procedure.drawing, modalities)], 1
    size = batch(getattr(procedure, "sampler", None))
    if isinstance(procedure, TrainedLabeler):
        # A source set adds a pass, for its own images or for a second network.
        return [size], 2 if experiment.read_source or getattr(procedure, "checkpoints", None) else 1
    views = sum(option.annotation == View for option in options_of(type(procedure)).values())
    return [size * max(1, views - 1), size], 1


def _stages(experiment: Experiment) -> dict[str, Procedure]:
    labeler, needs = experiment.labeler, experiment.needs
    stages = {"labeler": experiment.labeler_procedure, "method": experiment.method}
    only_read = isinstance(labeler, LabelReader) and not needs.labeler_weights
    if only_read or (needs.clusters and not isinstance(labeler, TrainedLabeler)):
        del stages["labeler"]
    return {name: each for name, each in stages.items() if isinstance(each, Procedure)}


def _fit_stage(experiment: Experiment, procedure: Procedure, memory: float, training: int, processes: int) -> StageFit:
    costs, (sizes, passes) = _costs(experiment, procedure, "whole"), step_images(experiment, procedure)
    length = experiment.config.train if procedure is experiment.method else experiment.config.labeler
    groups = group_sizes(group_shares(sizes, procedure.model.bn_group_size)) if length.epochs else [0]
    # A network that learns has gradients and two moments beside its weights.
    fixed = RESERVE + costs.weights * (IDLE_NETWORKS + 4 * passes)
    streamed = processes > 1 and isinstance(procedure, SelfTraining)
    held = min(training, len(MODALITIES) * DEVICE_ROWS) if streamed else training
    fixed += max(FEATURE_COPIES * held, cluster_capacity(training)) * costs.width * 4
    fixed += BATCH_COPIES * passes * sum(groups) * 3 * _area(procedure.size) * 4
    if len(groups) % processes:
        groups = [-(-each // processes) for each in groups]
    else:
        groups = groups[: len(groups) // processes]
    room = max(0, memory - fixed) / SLACK / passes
    budget, by_block = Budget(int(room / costs.image), 0, costs.separable), costs
    if budget.saving(groups).blocks:
        by_block = _costs(experiment, procedure, "by_block")
        budget = replace(budget, by_block=int(room / by_block.image))

    def peak(saving: Saving) -> float:
        step = passes * (max if saving.groups else sum)(groups) * (by_block if saving.blocks else costs).image
        return (fixed + SLACK * max(step, EMBEDDED * _costs(experiment, procedure, "embedding").image)) / GB

    return StageFit(peak(saving := budget.saving(groups)), peak(Saving()), saving, budget)


_counted: dict[tuple[Any, ...], Costs] = {}


def _costs(experiment: Experiment, procedure: Procedure, way: Way) -> Costs:
    runtime, architecture = experiment.runtime, replace(procedure.model, bn_group_size=0, neck_deviation=0.0)
    backbone = experiment.backbone.func, json.dumps(experiment.backbone_description)
    if (key := (backbone, architecture, procedure.size, runtime.precision, way)) not in _counted:
        try:
            with alone(), torch.random.fork_rng([]):
                with torch.device("meta"):
                    encoder = Encoder(experiment.backbone(), architecture).use(runtime)
                _counted[key] = _count(encoder, procedure.size, way)
        except Exception as error:  # A backbone may be anyone's. If it is broken, the real one will say so.
            cause = str(error).partition("\n")[0].rstrip(".")
            raise Uncountable(f"This network's memory cannot be counted ({type(error).__name__}: {cause}).") from error
    return _counted[key]


def _count(encoder: Encoder, size: tuple[int, int], way: Way) -> Costs:
    from reidkit.utils.counting import Tally, faked  # Fake tensors load torch's compiler, which takes a second.

    learns, weights = way != "embedding", sum(each.nbytes for each in encoder.state_dict().values())
    if way == "by_block":
        encoder.limit(Budget(0, 0, separable=False))
    with faked(encoder.train(learns)), torch.set_grad_enabled(learns):
        images = torch.empty(EMBEDDED, 3, *size, memory_format=torch.channels_last)
        with Tally() as tally:
            loss = encoder(images).embedding.sum()
            if learns:
                loss.backward()
    unknown: list[object] = [each for each in encoder.backbone.modules() if isinstance(each, _BatchNorm)]
    unknown += [each for each in encoder.head.modules() if isinstance(each, _BatchNorm | GroupedBatchNorm)]
    return Costs(tally.peak / EMBEDDED, weights, encoder.width, separable=not (tally.random or unknown))


def _free_memory(device: torch.device) -> float | None:
    """The least that any process has, since all must compute the same things again to exchange their statistics."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    world = current_world()
    free = torch.zeros(world.size, device=device)
    free[world.rank] = torch.cuda.mem_get_info(device)[0] / GB
    return float(world.total(free).min())


def _area(size: tuple[int, int]) -> int:
    return size[0] * size[1]
