"""CMC, mAP, mINP and open-set scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from reidkit.data import Record
from reidkit.errors import UsageError, suggest
from reidkit.evaluation.open_set import FALSE_ALARMS, found_at
from reidkit.utils.arrays import (
    Array,
    Integers,
    dot_products,
    expand_ranges,
    integers,
    matrix,
    query_and_gallery,
    row_blocks,
    stable_order,
)

MAX_RANK = 20


class Outcomes(NamedTuple):
    """How each scored query fared. Each field is (queries,)."""

    identities: np.ndarray
    ranks: np.ndarray
    average_precisions: np.ndarray


@dataclass(frozen=True)
class Scores:
    cmc: np.ndarray
    """`cmc[k - 1]` is the share of scored queries found within rank k."""
    mAP: float
    mINP: float
    open_set: dict[float, float]
    """For 1% and 10% of false alarms, the share of scored queries whose right person comes first and is accepted.

    Every query also serves as a stranger, in a search of the gallery without its own person.
    """
    queries: int
    """How many queries were scored."""
    skipped: int
    """How many had no match left in the gallery."""
    outcomes: Outcomes = field(repr=False)


class Tags(NamedTuple):
    ids: Tensor
    cameras: Tensor

    @classmethod
    def of(cls, records: Sequence[Record], device: torch.device | None = None) -> "Tags":
        return cls(
            *torch.tensor([[each.identity for each in records], [each.camera for each in records]], device=device)
        )

    def at(self, index: Any) -> "Tags":
        return Tags(self.ids[index], self.cameras[index])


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


def rules_of(protocol: str) -> Rules:
    if protocol not in PROTOCOLS:
        raise UsageError(f"Unknown protocol '{protocol}'. {suggest(protocol, PROTOCOLS)}")
    return PROTOCOLS[protocol]


def evaluate(
    query: Array | None = None,
    gallery: Array | None = None,
    *,
    distance: Array | None = None,
    query_ids: Integers | Sequence[str],
    gallery_ids: Integers | Sequence[str],
    query_cameras: Integers | None = None,
    gallery_cameras: Integers | None = None,
    protocol: str,
    max_rank: int = MAX_RANK,
) -> Scores:
    """Score one gallery by the cosine of features, or by a given `distance`. Ties keep gallery order.

    Identities are integers or text. Cameras are the data set's own numbers, from 1. Only `regdb` can do without them.
    """
    if rules_of(protocol).excluded and (query_cameras is None or gallery_cameras is None):
        raise UsageError(f"The {protocol} protocol needs query_cameras and gallery_cameras.")
    if distance is not None and query is None and gallery is None:
        rows, columns = matrix(distance, "distance"), None
    elif distance is None and query is not None and gallery is not None:
        rows, columns = query_and_gallery(query, gallery)
    else:
        raise UsageError("Give either query and gallery features, or distance.")
    width = rows.shape[1] if columns is None else len(columns)
    asked, offered = _numbered(query_ids, gallery_ids)
    queries = _tags("query", asked, query_cameras, len(rows), rows.device)
    entries = _tags("gallery", offered, gallery_cameras, width, rows.device)
    return score_galleries(rows, columns, queries, entries, [slice(None)], protocol, max_rank)[0]


def score_galleries(
    rows: Tensor,
    columns: Tensor | None,
    queries: Tags,
    entries: Tags,
    galleries: Sequence[Tensor | slice],
    protocol: str,
    max_rank: int = MAX_RANK,
) -> list[Scores]:
    """Each gallery is a choice of the entries, so all share one product. With no `columns`, the rows are distances."""
    pieces: list[list[tuple[Tensor, ...]]] = [[] for _ in galleries]
    rules = rules_of(protocol)
    if protocol == "sysu":
        _check_sysu_cameras(*(set(tags.cameras.unique().tolist()) for tags in (queries, entries)))
    # The product runs best on many rows at once, and the ranking on few.
    for block in row_blocks(len(rows), len(entries.ids) // 4):
        distances, asked = (
            rows[block] if columns is None else _negative_cosines(rows[block], columns),
            queries.at(block),
        )
        for chosen, own in zip(galleries, pieces, strict=True):
            offered = entries.at(chosen)
            for part in row_blocks(len(distances), 4 * len(offered.ids), rows.device):
                own.append(_score(distances[part, chosen], asked.at((part, None)), offered, rules))
    return [_summarise(own, len(rows), protocol, max_rank) for own in pieces]


def _check_sysu_cameras(query: set[int], gallery: set[int]) -> None:
    """The protocol singles out cameras 2 and 3, so another numbering would give another score."""
    # Counted from 0, the infrared cameras are 2 and 5. A gallery need not hold camera 0 to give that away.
    shifted = query <= {2, 5} and gallery <= {1, 3, 4} and gallery != {3}
    if shifted or min(query | gallery) < 1:
        raise UsageError(
            "The sysu protocol needs SYSU-MM01's own camera numbers, from 1 to 6 with 3 and 6 infrared. The queries "
            f"have {sorted(query)} and the gallery has {sorted(gallery)}. If they count from 0, add 1."
        )


def _summarise(pieces: Sequence[tuple[Tensor, ...]], count: int, protocol: str, max_rank: int) -> Scores:
    columns = (torch.cat(piece).cpu().numpy() for piece in zip(*pieces, strict=True))
    people, ranks, precisions, penalties, best, strangers = columns
    if len(ranks) == 0:
        excluded = PROTOCOLS[protocol].description
        raise UsageError(f"No query has a match in the gallery. The {protocol} protocol excludes {excluded}.")
    cmc = np.bincount(ranks - 1, minlength=max_rank)[:max_rank].cumsum() / len(ranks)
    open_set = {rate: found_at(rate, ranks == 1, best, strangers) for rate in FALSE_ALARMS}
    means, outcomes = (float(precisions.mean()), float(penalties.mean())), Outcomes(people, ranks, precisions)
    return Scores(cmc, *means, open_set, len(ranks), count - len(ranks), outcomes)


def _negative_cosines(queries: Tensor, gallery: Tensor) -> Tensor:
    pieces = [
        dot_products(queries, gallery[block]) for block in row_blocks(len(gallery), gallery.shape[1], gallery.device)
    ]
    return torch.cat(pieces, dim=1).neg_()


def _numbered(*sides: Any) -> tuple[Any, ...]:
    """Text as numbers that both sides share. The junk identity stays -1."""
    given = [each if isinstance(each, Tensor | str) or not np.iterable(each) else list(each) for each in sides]
    names = [name for each in given if isinstance(each, list) for name in each]
    if not any(isinstance(name, str) for name in names):
        return sides
    if not all(isinstance(each, list) for each in given) or not all(isinstance(name, str) and name for name in names):
        raise UsageError("query_ids and gallery_ids must be all integers or all text, with none missing.")
    numbers = {name: number for number, name in enumerate(sorted(set(names)))} | {"-1": -1}
    return tuple([numbers[name] for name in each] for each in given)


def _tags(role: str, ids: Integers, cameras: Integers | None, count: int, device: torch.device) -> Tags:
    people = integers(ids, f"{role}_ids", count).to(device)
    places = torch.zeros_like(people) if cameras is None else integers(cameras, f"{role}_cameras", count)
    return Tags(people, places.to(device))


def _score(distances: Tensor, queries: Tags, gallery: Tags, rules: Rules) -> tuple[Tensor, ...]:
    """The identity, rank, AP, INP and least distance of each query with a match, and every query's to other people."""
    correct = queries.ids == gallery.ids
    if rules.excluded:
        excluded = rules.excluded(queries, gallery)
        # Sent to the end of the ranking, an entry is ahead of no match, as if deleted.
        distances, correct = distances.masked_fill(excluded, torch.inf), correct & ~excluded
    order = stable_order(distances)
    owners, positions = correct.gather(1, order).nonzero(as_tuple=True)
    scored, owners, matches = owners.unique_consecutive(return_inverse=True, return_counts=True)

    ends = matches.cumsum(0)
    found = torch.arange(1, len(owners) + 1, device=order.device) - (ends - matches)[owners]
    precision = found.double() / (positions + 1)
    average = precision.new_zeros(len(scored)).index_add_(0, owners, precision) / matches
    ahead = positions[ends - matches]
    if rules.identity_cmc:
        people, person = gallery.ids.unique(return_inverse=True)
        rows, early = expand_ranges(scored * order.shape[1], ahead)
        seen = correct.new_zeros(len(scored), len(people))
        seen[rows, person[order.take(early)]] = True
        ahead = seen.sum(dim=1)
    best, strangers = distances[scored, order[scored, 0]], distances.masked_fill(correct, torch.inf).amin(dim=1)
    return queries.ids[scored, 0], ahead + 1, average, precision[ends - 1], best, strangers
