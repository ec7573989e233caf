"""Labelers that read their labels, and look at no features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from reidkit.data import UNKNOWN, Dataset, Modality
from reidkit.data.layout import spellings
from reidkit.errors import UsageError
from reidkit.labeling.label_files import read_labels, read_links


class LabelReader:
    def read(self, dataset: Dataset, modality: Modality) -> Tensor:
        """One integer for each training image of the modality."""
        raise NotImplementedError


class TrueLabeler(LabelReader):
    """The data set's own identities: the semi-supervised and supervised settings."""

    def read(self, dataset: Dataset, modality: Modality) -> Tensor:
        identities = dataset.identities(modality)
        if (identities == UNKNOWN).all():
            raise UsageError(
                f"'truth' needs identities, and none of the {modality} training images has one. "
                "A manifest can give them."
            )
        return identities


@dataclass(frozen=True)
class FileLabeler(LabelReader):
    """Labels from a CSV file with the columns path and label, such as a run's labels.csv."""

    path: Path

    def read(self, dataset: Dataset, modality: Modality) -> Tensor:
        return self._in_order(read_labels(self.path), dataset, modality)

    def links(self, dataset: Dataset) -> Tensor:
        """For each infrared training image, the visible label that the file links it to, or -1."""
        return self._in_order(read_links(self.path), dataset, "infrared")

    def _in_order(self, listed: Mapping[str, int], dataset: Dataset, modality: Modality) -> Tensor:
        known = {record.path for record in dataset.train}
        labels = {next(filter(known.__contains__, spellings(path)), path): label for path, label in listed.items()}
        wanted = [record.path for record in dataset.training(modality)]
        self._refuse(sorted(labels.keys() - known), "are not training images")
        self._refuse([path for path in wanted if path not in labels], "of the training set have no row")
        return torch.tensor([labels[path] for path in wanted])

    def _refuse(self, paths: Sequence[str], problem: str) -> None:
        if paths:
            raise UsageError(
                f"{self.path}: {len(paths)} images {problem}, such as {paths[0]}. Labels belong to the data set and "
                "trial that they were made for. To leave an image out, give it the label -1."
            )
