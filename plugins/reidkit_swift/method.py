"""SWIFT on the training loop: the closed form, fine-tuning against its labels, and the closed form again."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import ClassVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reidkit.augmentation import Erase, Flip, Normalize, PadCrop, View
from reidkit.data import MODALITIES, Modality
from reidkit.labeling import ConstraintOptions, Constraints
from reidkit.labels import cluster_count, group_means, require_clusters
from reidkit.memories import ClusterMemory
from reidkit.methods import Handover, Needs
from reidkit.methods.cluster_contrast import MemoryOptions, SelfTraining
from reidkit.models import Architecture, DiscriminantHead, Encoder
from reidkit.optim import AdamW, CosineSchedule, Optimizer
from reidkit.options import Size
from reidkit.samplers import CrossCameraSampler, Sampler, draw_images
from reidkit.training import Batch, Draw, Labelled, Method, Output, Plan, Procedure, Stage, Terms
from reidkit.training.estimate import duration
from reidkit.utils.distributed import alone, current_world
from reidkit_swift import closed_form
from reidkit_swift.alignment import COPIES
from reidkit_swift.augmentation import RandomSensor
from reidkit_swift.closed_form import Choices, Search
from reidkit_swift.reading import cell_reader, make_colour_blind, read_moved_copies, read_site, seconds_per_image
from reidkit_swift.site import Site
from reidkit_swift.validation import held_out_separation, hold_out

logger = logging.getLogger("reidkit.swift")
"""Under the core's logger, whose notes the command shows."""

SIZE, LAYERS = (128, 64), (2, 3)
TUNED_SHARE = 0.5
"""Weights halfway back to their start keep what was learnt, and forget less (Wortsman et al., WiSE-FT, CVPR 2022)."""
CLEAR_GAIN = 1.05
"""Fine-tuning must raise the held-out classes' d' by this factor. A smaller gain is within the noise."""
CPU_STEPS = (20, 80)
"""The fewest and the most in an epoch. The budget counts steps and not seconds, so that a seed repeats its run."""


class SWIFT(Method):
    """SWIFT: a head and pseudo-labels in closed form, then fine-tuning, which is kept only if it helped."""

    @dataclass(frozen=True, kw_only=True)
    class Options(Procedure):
        size: Size = SIZE
        model: Architecture = Architecture(layers=LAYERS, projection=512, neck="none", second_look=1.5)
        search: Search = Search()
        constraints: ConstraintOptions = ConstraintOptions()
        optimizer: Optimizer = AdamW(
            lr=2e-4, weight_decay=0.01, schedule=CosineSchedule(), warmup_epochs=2, frozen_batch_norm=True
        )
        memory: MemoryOptions = MemoryOptions(temperature=0.1, momentum=0.8, rule="mean")
        sampler: Sampler = CrossCameraSampler(batch_size=16, instances=2)
        """It draws each modality's part of a batch."""
        view: View = (RandomSensor(), PadCrop(6), Flip(), Normalize())
        colour_view: View = (PadCrop(6), Flip(), Normalize(), Erase())
        """It takes the place of `view` for a set with no infrared images, where colour tells people apart."""

        epochs: ClassVar[int] = 6
        steps: ClassVar[None] = None
        modalities: ClassVar[tuple[Modality, ...]] = MODALITIES

        def __post_init__(self) -> None:
            if not self.model.projection:
                raise ValueError("model.projection is the width of the head that SWIFT fits, so it cannot be 0.")

        def loss_terms(self) -> Terms:
            return {"contrast": 1.0}

    needs = Needs(
        labeler="swift",
        clusters=True,
        infrared=False,
        self_training=SelfTraining(size=SIZE, model=Architecture(layers=LAYERS, stripes=8, neck="none")),
    )

    def __init__(self, options: Options, stage: Stage, handover: Handover) -> None:
        super().__init__(stage.encoder(), options.loss_terms())
        self.options, self.labeler, self.epochs = options, handover.relabeler(), stage.epochs
        self.images = {modality: stage.images(modality) for modality in handover.modalities}
        count = sum(map(len, self.images.values()))
        self.constraints = handover.constraints or Constraints.none(count)
        self.classes = nn.Buffer(torch.full((2, count), -1))
        """Every image's pseudo-label, in one numbering for both modalities, from the first fit and from the last."""
        self.choices = nn.Buffer(torch.zeros(2, len(Choices._fields)))
        self.kept = nn.Buffer(torch.tensor(0))
        """Which of the two stands."""
        self.taught = nn.Buffer(torch.full((count,), -1))
        """The first pseudo-labels, without the classes that are held out of fine-tuning."""
        self.separation = nn.Buffer(torch.zeros(2))
        """Of the held-out classes, before and after fine-tuning."""
        self.memories = nn.ModuleDict(
            {each: ClusterMemory(count // 2 + 1, self.encoder.width, **asdict(options.memory)) for each in self.images}
        )
        self.untuned = copy.deepcopy(self.encoder).requires_grad_(False)
        self.default_steps = stage.steps or _steps(count, self.images["visible"].device)
        self._site: Site | None = None

    @property
    def head(self) -> DiscriminantHead:
        return cast(DiscriminantHead, self.encoder.head)

    @torch.no_grad()
    def start(self) -> None:
        if "infrared" in self.images:
            make_colour_blind(self.encoder.backbone)
        self._announce()
        self._site = self._fit(0, cell_reader(self.encoder, glance=True))
        require_clusters(self.classes[0], "training")
        self.untuned.load_state_dict(self.encoder.state_dict())

    def plan(self, epoch: int, steps: int, rng: np.random.Generator) -> Plan:
        if epoch == 0:
            self._prepare_tuning()
        view, plan = self.options.view if "infrared" in self.images else self.options.colour_view, {}
        for modality, labels in self._by_modality(self.taught.cpu()).items():
            if (labels >= 0).any():
                indices = draw_images(self.options.sampler, labels, self.images[modality].cameras, steps, rng)
                plan[str(modality)] = Draw(self.images[modality], view, indices, labels[indices])
        return plan

    def forward(self, batch: Batch) -> Output:
        """Contrast each image with the centroids of each modality in which its class has one."""
        features = self.encoder(**{modality: part.images for modality, part in batch.items()}).embedding
        labels = torch.cat([part.labels for part in batch.values()])
        memories = cast(list[ClusterMemory], list(self.memories.values()))
        losses = [memory(features, labels.where(memory.active[labels], -1)) for memory in memories]
        return Output({"contrast": torch.stack(losses).sum()}, {"all": Labelled(features, labels)})

    def embeddings(self, batch: Batch, output: Output) -> Mapping[str, Labelled]:
        return output.features

    def update(self, batch: Batch, output: Output) -> None:
        features = output.features["all"].features.split([len(part.labels) for part in batch.values()])
        for (modality, part), own in zip(batch.items(), features, strict=True):
            cast(ClusterMemory, self.memories[modality]).update(own, part.labels)

    @torch.no_grad()
    def finish(self) -> None:
        self._site = None
        if self.epochs:
            self._judge_tuning()
        if self._tuning_helped or self.encoder.architecture.second_look:
            self._fit(1, cell_reader(self.encoder))
            if not self.kept.fill_(cluster_count(self.classes[1]) >= 2):
                self.encoder.load_state_dict(self.untuned.state_dict())

    def labels(self) -> Mapping[Modality, Tensor]:
        return {modality: _compact(labels) for modality, labels in self._by_modality(self.classes[self.kept]).items()}

    def links(self) -> Tensor | None:
        if "infrared" not in self.images:
            return None
        visible, infrared = self._by_modality(self.classes[self.kept]).values()
        return visible.new_full((len(self.taught) + 1,), -1).index_put_((visible,), _compact(visible))[infrared]

    def notes(self) -> Mapping[str, float]:
        notes = dict(zip(Choices._fields, self.choices[self.kept].tolist(), strict=True))
        for layer, pool in zip(self.encoder.chosen, self.head.poolings, strict=True):
            notes[f"layer_{layer}_weight"] = float(pool.weight)
        before, after = self.separation.tolist()
        if self.epochs:
            notes |= {"held_out_before": before, "held_out_after": after}
            notes["fine_tuned"] = int(self.kept * self._tuning_helped)
        return notes

    @property
    def _tuning_helped(self) -> bool:
        return bool(self.separation[1] > CLEAR_GAIN * self.separation[0].abs())

    def _announce(self) -> None:
        """A step costs about three glances at its batch."""
        count, steps = len(self.taught), self.epochs * (self.default_steps or 0)
        batch = getattr(self.options.sampler, "batch_size", 16) * len(self.images)
        read, look = count + min(count, COPIES), self.encoder.architecture.second_look
        glances = read + (3 * steps * batch + count if steps else 0) + (read * (1 + look**2) if steps or look else 0)
        seconds = glances * seconds_per_image(cell_reader(self.encoder, glance=True), self.images["visible"])
        logger.info("SWIFT takes about %s, with %d steps of fine-tuning.", duration(seconds), steps)

    def _read(self, reader: Encoder) -> Site:
        return read_site(reader, list(self.images.values()), self.constraints)

    def _fit(self, turn: int, reader: Encoder) -> Site:
        site, copies = self._read(reader), read_moved_copies(reader, list(self.images.values()))
        with alone():
            self.classes[turn], choices = closed_form.fit(self.head, site, copies, self.labeler, self.options.search)
        self.choices[turn] = torch.tensor(choices)
        return site

    @torch.no_grad()
    def _prepare_tuning(self) -> None:
        # A finished run of no epochs may be resumed with some.
        site = self._site or self._read(cell_reader(self.encoder, glance=True))
        self._site, head, labels = None, self.head, self.classes[0].cpu()
        self.taught.copy_(taught := labels.masked_fill(hold_out(site, labels), -1))
        self.separation[0] = held_out_separation(head, site, labels, taught < 0)
        for modality, rows in self._by_modality(torch.arange(len(labels))).items():
            memory, rows = cast(ClusterMemory, self.memories[modality]), rows[taught[rows] >= 0]
            if len(rows):
                blocks = (head.describe(head.align(*each)) for each in site.blocks(rows, memory.bank.device))
                features = torch.cat([F.normalize(each @ head.projection, dim=1) for each in blocks])
                memory.reset(F.normalize(group_means(features, taught[rows], len(memory.bank)), dim=1))
                memory.active.zero_()[self.taught[rows]] = True

    def _judge_tuning(self) -> None:
        for tuned, start in zip(self.encoder.parameters(), self.untuned.parameters(), strict=True):
            tuned.lerp_(start, 1 - TUNED_SHARE)
        site = self._read(cell_reader(self.encoder, glance=True))
        self.separation[1] = held_out_separation(self.head, site, self.classes[0].cpu(), self.taught.cpu() < 0)
        current_world().broadcast_([self.separation])  # What follows is shared, so all must take the same turn.
        if not self._tuning_helped:
            self.encoder.load_state_dict(self.untuned.state_dict())
        message = "Fine-tuning took the held-out classes' d' from %.2f to %.2f, and is %s."
        logger.info(message, *self.separation.tolist(), "kept" if self._tuning_helped else "undone")

    def _by_modality(self, values: Tensor) -> dict[Modality, Tensor]:
        return dict(zip(self.images, values.split([len(each) for each in self.images.values()]), strict=True))


def _steps(images: int, device: torch.device) -> int:
    """An epoch is a pass over the images on a GPU, and two thirds of one on a CPU, within bounds."""
    return max(CPU_STEPS[1], images // 32) if device.type == "cuda" else int(np.clip(images // 48, *CPU_STEPS))


def _compact(labels: Tensor) -> Tensor:
    """Number the classes from 0 without gaps. Unlike `renumber`, it keeps a class that has one image here."""
    return torch.cat([labels.new_tensor([-1]), labels]).unique(return_inverse=True)[1][1:] - 1
