"""Learning to find the person in a loose box, from copies of the crops that were moved by known amounts."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reidkit.labels import group_means
from reidkit.models import DiscriminantHead
from reidkit.utils.arrays import evenly
from reidkit_swift.site import Site

COPIES = 1000
MOST_MOVE = (0.25, 0.25, 0.15)
"""Across and down in half sides, and the log of the zoom."""
MEAN_SAMPLE = 2048


class MovedCopies(NamedTuple):
    rows: Tensor
    """(M,): the images that were copied."""
    moves: Tensor
    """(M, 3): how each copy's box was moved."""
    cells: Tensor


def draw_moves(count: int) -> tuple[Tensor, Tensor]:
    """Return the images to copy, and a random move for each."""
    rows = evenly(count, COPIES)
    return rows, (2 * torch.rand(len(rows), 3) - 1) * torch.tensor(MOST_MOVE)


def move_boxes(images: Tensor, moves: Tensor) -> Tensor:
    """Crop (N, 3, H, W) images again with moved boxes. What lies outside is a reflection, so it leaves no edge."""
    matrices = torch.cat([moves[:, 2].exp()[:, None, None] * torch.eye(2).to(moves), moves[:, :2, None]], dim=2)
    grid = F.affine_grid(matrices, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def fit_locator(head: DiscriminantHead, site: Site, copies: MovedCopies) -> Tensor:
    """Return the ridge regression from the change in an image's cells to the move that undoes it.

    No one knows where the person is in the original, and in a difference that cancels.
    """
    after, before = (head.landmarks(each.to(head.locator.device)) for each in (copies.cells, site.cells[copies.rows]))
    changes = after - before
    gram = changes @ changes.T
    gram.diagonal().add_(gram.diagonal().mean().clamp(min=1e-6))
    return changes.T @ torch.linalg.solve(gram, -copies.moves.to(gram))


def set_alignment(head: DiscriminantHead, site: Site, locator: Tensor) -> None:
    """Give the head this locator, and the modalities' means that go with it."""
    rows = evenly(len(site.cells), MEAN_SAMPLE)
    blocks, modalities = list(site.blocks(rows, locator.device)), site.infrared[rows].long()

    def modality_means(values: list[Tensor]) -> Tensor:
        means = group_means(torch.cat(values), modalities, 2)
        return means if modalities.any() else means[[0, 0]]

    head.locator.copy_(locator)
    head.offsets.copy_(modality_means([head.landmarks(cells) @ locator for cells, _ in blocks]))
    head.means.zero_()
    head.means.copy_(modality_means([head.align(*block) for block in blocks]))
