"""Running the backbone once over the training images, to keep its cells."""

import copy
import time
from collections.abc import Sequence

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


def read_site(encoder: Encoder, sets: Sequence[ImageSet], constraints: Constraints) -> tuple[Site, MovedCopies]:
    """Return the cells of the training images, and those of moved copies of some."""
    reader, sizes = copy.copy(encoder), [len(images) for images in sets]
    reader._modules = {**encoder._modules, "pooling": _Cells(encoder.head), "centring": None, "neck": nn.Identity()}
    cells = torch.empty(sum(sizes), reader.width, dtype=torch.float16)
    infrared = torch.cat([torch.full((len(images),), images.modality == "infrared") for images in sets])
    cameras = (2 * torch.cat([images.cameras for images in sets]) + infrared).unique(return_inverse=True)[1]
    (rows, moves), copies, start = draw_moves(len(cells)), [], 0

    def read(pixels: Tensor, like: ImageSet) -> Tensor:
        return embed(reader, ImageSet(pixels, like.cameras[:0], like.modality, like.device)).half().cpu()

    for images in sets:
        for pixels in images.pixels.split(CHUNK):
            cells[start : start + len(pixels)] = read(pixels, images)
            if (own := (rows >= start) & (rows < start + len(pixels))).any():
                originals = pixels[(rows[own] - start).to(pixels.device)].permute(0, 3, 1, 2).float()
                moved = move_boxes(originals, moves[own].to(pixels.device)).round().byte()
                copies.append(read(moved.permute(0, 2, 3, 1).contiguous(), images))
            start += len(pixels)
    site = Site(cells.unflatten(1, (CELLS, -1)), infrared, cameras, constraints)
    return site, MovedCopies(rows, moves, torch.cat(copies).unflatten(1, (CELLS, -1)))


class _Cells(Head):
    """Stands in for the head, and stops after its first step."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        assert isinstance(head, DiscriminantHead)
        self.head, self.width = head, CELLS * sum(head.widths)

    def forward(self, maps: Sequence[Tensor], infrared: Tensor) -> Tensor:
        return self.head.cells(maps).flatten(1)
