"""Contact sheets of clusters."""

import random
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from reidkit.data import Dataset, Modality, Record
from reidkit.reports.rendering import write_page
from reidkit.samplers import members_by_label


class Strip(NamedTuple):
    label: int
    size: int
    shown: list[Record]


class Sheet(NamedTuple):
    modality: Modality
    clusters: int
    strips: list[Strip]
    left_out: Strip


def contact_sheets(
    dataset: Dataset, labels: Mapping[Modality, Tensor], *, largest: int, others: int, members: int = 18
) -> list[Sheet]:
    """The largest clusters, in which people merge first, and then a random sample of the others."""
    rng, sheets = random.Random(0), []

    def strip(label: int, rows: list[int], records: list[Record]) -> Strip:
        return Strip(label, len(rows), [records[row] for row in sorted(rng.sample(rows, min(members, len(rows))))])

    for modality, values in labels.items():
        records = dataset.training(modality)
        clusters = sorted(members_by_label(values).items(), key=lambda cluster: -len(cluster[1]))
        rest = range(largest, len(clusters))
        chosen = clusters[:largest] + [clusters[each] for each in sorted(rng.sample(rest, min(others, len(rest))))]
        strips = [strip(label, rows.tolist(), records) for label, rows in chosen]
        sheets.append(Sheet(modality, len(clusters), strips, strip(-1, (values < 0).nonzero()[:, 0].tolist(), records)))
    return sheets


def write_cluster_page(path: Path, title: str, dataset: Dataset, labels: Mapping[Modality, Tensor]) -> None:
    sheets = contact_sheets(dataset, labels, largest=10, others=30)
    write_page(path, "clusters.html", title=title, root=dataset.root, sheets=sheets)
