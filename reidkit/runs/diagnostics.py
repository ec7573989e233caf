"""How many labels there are and, where identities are known, how right they are."""

from torch import Tensor

from reidkit.data import UNKNOWN, Dataset, Modality
from reidkit.evaluation import label_quality
from reidkit.labels import cluster_count, commonest
from reidkit.training import Method


def diagnose(dataset: Dataset, method: Method) -> dict[str, float]:
    labels, links = method.labels(), method.links()
    entry = {
        f"{modality}/{name}": figure
        for modality, values in labels.items()
        for name, figure in describe_labels(dataset, modality, values).items()
    }
    if links is not None:
        visible, infrared, truth = labels["visible"].cpu(), links.cpu(), dataset.identities("infrared")
        # A class stands for the person who has most images in it.
        people = commonest(dataset.identities("visible"), visible, cluster_count(visible))
        if (known := truth != UNKNOWN).any() and (people != UNKNOWN).any():
            entry["infrared/accuracy"] = float(((infrared >= 0) & (people[infrared] == truth))[known].double().mean())
        entry["infrared/empty_classes"] = len(people) - len(infrared[infrared >= 0].unique())
    return entry


def describe_labels(dataset: Dataset, modality: Modality, labels: Tensor) -> dict[str, float]:
    labels, truth = labels.cpu(), dataset.identities(modality)
    sizes = labels[labels >= 0].unique(return_counts=True)[1].tolist()
    figures: dict[str, float] = {
        "clusters": len(sizes),
        "left_out": len(labels) - sum(sizes),
        "largest": max(sizes, default=0),
    }
    known = truth != UNKNOWN
    return figures | (label_quality(truth[known], labels[known])._asdict() if known.any() else {})
