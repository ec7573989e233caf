"""Label propagation on small graphs. Leading dimensions are a batch."""

import torch
from torch import Tensor


def mutual(similarity: Tensor, k: int) -> Tensor:
    """Whether two nodes are each among the other's k most similar, counting themselves."""
    nearest = similarity.argsort(dim=-1, descending=True, stable=True)[..., :k]
    chosen = torch.zeros_like(similarity, dtype=torch.bool).scatter_(-1, nearest, True)
    return chosen & chosen.mT


def propagate(affinity: Tensor, seeds: Tensor | None = None) -> Tensor:
    """The seeds' columns of (I - 0.99 Z)^-1, where Z is the normalised affinity without its diagonal.

    By default, the only seed is the first node.
    """
    affinity = affinity.double()
    scale = (affinity.sum(dim=-1) + 1e-16).rsqrt()
    system = -0.99 * scale[..., None] * affinity * scale[..., None, :]
    system.diagonal(dim1=-2, dim2=-1).fill_(1)
    nodes = torch.arange(system.shape[-1], device=system.device)[:, None]
    sources = (nodes == (0 if seeds is None else seeds[..., None, :])).to(system.dtype)
    return torch.linalg.solve(system, sources.expand(*system.shape[:-1], -1))
