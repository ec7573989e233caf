"""Running the backbone once over the training images, to keep its cells."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from reidkit.augmentation import LUMA
from reidkit.data import ImageSet
from reidkit.inference import embed
from reidkit.labeling import Constraints
from reidkit.models import Backbone, DiscriminantHead, Encoder, Head
from reidkit.models.discriminant import CELLS
from reidkit_swift.alignment import MovedCopies, draw_moves, move_boxes
from reidkit_swift.site import Site

CHUNK = 2048
"""This many images' cells are held in float32 at a time."""


@torch.no_grad()
def make_colour_blind(backbone: Backbone) -> None:
    """Let the first convolution see only brightness. An infrared image has no colour to be matched by."""
    for layer in [each for each in backbone.modules() if isinstance(each, nn.Conv2d) and each.in_channels == 3]:
        layer.weight.copy_(layer.weight.sum(dim=1, keepdim=True) * layer.weight.new_tensor(LUMA)[:, None, None])


def seconds_per_image(encoder: Encoder, images: ImageSet) -> float:
    """Time the encoder on a few images, after a pass that warms it up."""
    few = ImageSet(images.pixels[:32], images.cameras[:32], images.modality, images.device)
    embed(encoder, few).cpu()
    began = time.perf_counter()
    embed(encoder, few).cpu()
    return (time.perf_counter() - began) / len(few)


def cell_reader(encoder: Encoder, *, glance: bool = False) -> Encoder:
    """Return a view of the encoder whose embedding is its cells. A `glance` leaves out the second look."""
    reader = copy.copy(encoder)
    reader._modules = {**encoder._modules, "pooling": _Cells(encoder.head), "centring": None, "neck": nn.Identity()}
    reader.architecture = replace(encoder.architecture, second_look=0) if glance else encoder.architecture
    return reader


def read_site(reader: Encoder, sets: Sequence[ImageSet], constraints: Constraints) -> Site:
    """Return the cells of the training images."""
    cells, start = torch.empty(sum(map(len, sets)), CELLS, reader.width // CELLS, dtype=torch.float16), 0
    for images in sets:
        for pixels in images.pixels.split(CHUNK):
            cells[start : start + len(pixels)] = _read(reader, pixels, images)
            start += len(pixels)
    infrared = torch.cat([torch.full((len(images),), images.modality == "infrared") for images in sets])
    cameras = (2 * torch.cat([images.cameras for images in sets]) + infrared).unique(return_inverse=True)[1]
    return Site(cells, infrared, cameras, constraints)


def read_moved_copies(reader: Encoder, sets: Sequence[ImageSet]) -> MovedCopies:
    """Return the cells of some training images whose boxes were moved at random."""
    (rows, moves), cells, start = draw_moves(sum(map(len, sets))), [], 0
    for images in sets:
        if (own := (rows >= start) & (rows < start + len(images))).any():
            originals = images.pixels[(rows[own] - start).to(images.pixels.device)].permute(0, 3, 1, 2).float()
            moved = move_boxes(originals, moves[own].to(originals.device)).round().byte()
            cells.append(_read(reader, moved.permute(0, 2, 3, 1).contiguous(), images))
        start += len(images)
    return MovedCopies(rows, moves, torch.cat(cells))


def _read(reader: Encoder, pixels: Tensor, like: ImageSet) -> Tensor:
    rows = embed(reader, ImageSet(pixels, like.cameras[:0], like.modality, like.device))
    return rows.half().cpu().unflatten(1, (CELLS, -1))


class _Cells(Head):
    """Stands in for the head, and stops after its first step."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        assert isinstance(head, DiscriminantHead)
        self.head, self.width = head, CELLS * sum(head.widths)

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        return self.head.cells(maps).flatten(1)
