"""CMC, mAP and mINP."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reidkit.arrays import Array, Integers, dot_products, integers, matrix, query_and_gallery, row_blocks, stable_order
from reidkit.errors import UsageError, suggest


@dataclass(frozen=True)
class Scores:
    cmc: np.ndarray
    """`cmc[k - 1]` is the share of scored queries found within rank k."""
    mAP: float
    mINP: float
    queries: int
    """How many queries were scored."""
    skipped: int
    """How many had no match left in the gallery."""


class Tags(NamedTuple):
    ids: Tensor
    cameras: Tensor


class Rules(NamedTuple):
    excluded: Callable[[Tags, Tags], Tensor] | None
    """The gallery entries that a query ignores."""
    description: str
    identity_cmc: bool
    """Whether a rank counts the people ahead of the first match, not their images."""


def _same_room(query: Tags, gallery: Tags) -> Tensor:
    return (query.cameras == 3) & (gallery.cameras == 2)


def _same_view(query: Tags, gallery: Tags) -> Tensor:
    return (query.ids == gallery.ids) & (query.cameras == gallery.cameras)


def _same_view_or_junk(query: Tags, gallery: Tags) -> Tensor:
    return _same_view(query, gallery) | (gallery.ids == -1)


PROTOCOLS = {
    "sysu": Rules(_same_room, "camera 2 for queries from camera 3", identity_cmc=True),
    "regdb": Rules(None, "nothing", identity_cmc=False),
    "llcm": Rules(_same_view, "the same person under the same camera", identity_cmc=True),
    "market": Rules(_same_view_or_junk, "junk, and the same person under the same camera", identity_cmc=False),
}


def evaluate(
    query: Array | None = None,
    gallery: Array | None = None,
    *,
    distance: Array | None = None,
    query_ids: Integers,
    gallery_ids: Integers,
    query_cameras: Integers | None = None,
    gallery_cameras: Integers | None = None,
    protocol: str,
    max_rank: int = 20,
) -> Scores:
    """Score one gallery by the cosine of features, or by a given `distance`. Ties keep gallery order.

    Cameras are the data set's own numbers, from 1. Only `regdb` can do without them.
    """
    if protocol not in PROTOCOLS:
        raise UsageError(f"Unknown protocol '{protocol}'. {suggest(protocol, PROTOCOLS)}")
    rules = PROTOCOLS[protocol]
    if rules.excluded and (query_cameras is None or gallery_cameras is None):
        raise UsageError(f"The {protocol} protocol needs query_cameras and gallery_cameras.")
    if distance is not None and query is None and gallery is None:
        rows, columns = matrix(distance, "distance"), None
    elif distance is None and query is not None and gallery is not None:
        rows, columns = query_and_gallery(query, gallery)
    else:
        raise UsageError("Give either query and gallery features, or distance.")
    width = rows.shape[1] if columns is None else len(columns)
    queries = _tags("query", query_ids, query_cameras, len(rows), rows.device)
    entries = _tags("gallery", gallery_ids, gallery_cameras, width, rows.device)

    pieces = []
    # The product runs best on many rows at once, and the ranking on few.
    for block in row_blocks(len(rows), width // 4):
        distances = rows[block] if columns is None else _negative_cosines(rows[block], columns)
        ids, cameras = queries.ids[block, None], queries.cameras[block, None]
        for part in row_blocks(len(distances), 4 * width, rows.device):
            pieces.append(_score(distances[part], Tags(ids[part], cameras[part]), entries, rules))
    ranks, precisions, penalties = (torch.cat(piece).cpu().numpy() for piece in zip(*pieces, strict=True))
    if len(ranks) == 0:
        raise UsageError(f"No query has a match in the gallery. The {protocol} protocol excludes {rules.description}.")
    cmc = np.bincount(ranks - 1, minlength=max_rank)[:max_rank].cumsum() / len(ranks)
    return Scores(cmc, float(precisions.mean()), float(penalties.mean()), len(ranks), len(rows) - len(ranks))


def _negative_cosines(queries: Tensor, gallery: Tensor) -> Tensor:
    pieces = [
        dot_products(queries, gallery[block]) for block in row_blocks(len(gallery), gallery.shape[1], gallery.device)
    ]
    return torch.cat(pieces, dim=1).neg_()


def _tags(role: str, ids: Integers, cameras: Integers | None, count: int, device: torch.device) -> Tags:
    people = integers(ids, f"{role}_ids", count).to(device)
    places = torch.zeros_like(people) if cameras is None else integers(cameras, f"{role}_cameras", count)
    return Tags(people, places.to(device))


def _score(distances: Tensor, queries: Tags, gallery: Tags, rules: Rules) -> tuple[Tensor, Tensor, Tensor]:
    """The rank, AP and INP of each query that has a match."""
    correct = queries.ids == gallery.ids
    if rules.excluded:
        excluded = rules.excluded(queries, gallery)
        # Sent to the end of the ranking, an entry is ahead of no match, as if deleted.
        distances, correct = distances.masked_fill(excluded, torch.inf), correct & ~excluded
    valid = correct.any(dim=1)
    order = stable_order(distances[valid])
    hits = correct[valid].gather(1, order)

    owners, positions = hits.nonzero(as_tuple=True)
    matches = torch.bincount(owners, minlength=len(hits))
    ends = matches.cumsum(0)
    found = torch.arange(1, len(owners) + 1, device=hits.device) - (ends - matches)[owners]
    precision = found.double() / (positions + 1)
    average = precision.new_zeros(len(hits)).index_add_(0, owners, precision) / matches
    ahead = positions[ends - matches]
    if rules.identity_cmc:
        people, person = gallery.ids.unique(return_inverse=True)
        early = torch.arange(order.shape[1], device=order.device) < ahead[:, None]
        seen = hits.new_zeros(len(hits), len(people) + 1)
        ahead = seen.scatter_(1, person[order].masked_fill_(~early, len(people)), True)[:, :-1].sum(dim=1)
    return ahead + 1, average, precision[ends - 1]
