"""Figures from the logs of runs. Each is None if no log has its data."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from reidkit.data import MODALITIES
from reidkit.tables import QUALITY

Log = Sequence[Mapping[str, Any]]


def label_curves(logs: Mapping[str, Log]) -> Figure | None:
    """Label quality and cluster counts. The stages lie end to end, and a dotted line starts each."""
    panels = {**QUALITY, "clusters": "clusters", "left_out": "images left out", "accuracy": "right visible class"}
    figure = Figure(figsize=(14, 6))
    for axes, (key, title) in zip(figure.subplots(2, 4).flat, panels.items(), strict=True):
        axes.set(title=title, xlabel="epoch, over all stages")
        for name, log in logs.items():
            epochs = [entry for entry in log if "epoch" in entry]
            for modality, style in zip(MODALITIES, ("-", "--"), strict=True):
                values = [entry.get(f"{modality}/{key}", float("nan")) for entry in epochs]
                axes.plot(values, style, marker=".", label=f"{name}, {modality}" if len(logs) > 1 else modality)
            for position, entry in enumerate(epochs):
                if position and entry["epoch"] == 0:
                    axes.axvline(position - 0.5, color="grey", linestyle=":")
    figure.axes[0].legend()
    return figure if any("epoch" in entry for log in logs.values() for entry in log) else None


def modality_logit(logs: Mapping[str, Log]) -> Figure | None:
    """The modality classifier's mean logit. Overlay a run without its batch norm to see that drift."""
    figure = Figure(figsize=(6, 4))
    axes = figure.add_subplot(xlabel="epoch", ylabel="mean logit of the modality classifier")
    for name, log in logs.items():
        if values := [entry["modality_logit"] for entry in log if "modality_logit" in entry]:
            axes.plot(values, marker=".", label=name)
    if not axes.lines:
        return None
    axes.legend()
    return figure


def class_sizes(log: Log) -> Figure | None:
    """How the last epoch's infrared images spread over the classes, with and without the assigner."""
    series = {
        key.removeprefix("class_sizes/"): value for key, value in log[-1].items() if key.startswith("class_sizes/")
    }
    if not series:
        return None
    figure = Figure(figsize=(6, 4))
    axes = figure.add_subplot(xlabel="visible classes, largest first", ylabel="infrared images")
    for name, sizes in series.items():
        axes.stairs(sorted(sizes, reverse=True), label=name, linewidth=2)
    axes.legend()
    return figure
