"""Figures from the logs of runs. Each is None if no log has its data."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from reidkit.data import MODALITIES
from reidkit.reports.tables import QUALITY

Log = Sequence[Mapping[str, Any]]


def style() -> AbstractContextManager[None]:
    # Names of runs and rows are text, even with dollar signs in them.
    settings: Any = {"text.parse_math": False, "figure.constrained_layout.use": True, "svg.hashsalt": "reidkit"}
    return matplotlib.rc_context(settings | {"svg.fonttype": "none"})


def label_curves(logs: Mapping[str, Log]) -> Figure | None:
    """Cluster counts, stability and quality. The stages lie end to end, and a dotted line starts each."""
    titles = {"clusters": "clusters", "left_out": "images left out", "stability": "stability", **QUALITY}
    titles["accuracy"] = "right visible class"
    logged = {key.partition("/")[2] for log in logs.values() for entry in log if "epoch" in entry for key in entry}
    if not (keys := [key for key in titles if key in logged]):
        return None
    figure = _panels(len(keys))
    for axes, key in zip(figure.axes, keys, strict=True):
        axes.set(title=titles[key], xlabel="epoch, over all stages")
        for name, log in logs.items():
            epochs = [entry for entry in log if "epoch" in entry]
            for modality, style in zip(MODALITIES, ("-", "--"), strict=True):
                values = [entry.get(f"{modality}/{key}", float("nan")) for entry in epochs]
                axes.plot(values, style, marker=".", label=f"{name}, {modality}" if len(logs) > 1 else modality)
            for position, entry in enumerate(epochs):
                if position and entry["epoch"] == 0:
                    axes.axvline(position - 0.5, color="grey", linestyle=":")
    figure.axes[0].legend()
    return figure


def losses(log: Log) -> Figure | None:
    """A panel for each stage, with its weighted total and its unweighted terms."""
    epochs = [entry for entry in log if "epoch" in entry]
    if not (stages := list(dict.fromkeys(entry["stage"] for entry in epochs))):
        return None
    figure = _panels(len(stages), across=2)
    for axes, stage in zip(figure.axes, stages, strict=True):
        entries = [entry for entry in epochs if entry["stage"] == stage]
        axes.plot([entry["loss"] for entry in entries], "k.-", label="weighted total")
        for key in (key for key in entries[0] if key.startswith("loss/")):
            axes.plot([entry[key] for entry in entries], ".-", linewidth=1, label=key.removeprefix("loss/"))
        axes.set(title=stage, xlabel="epoch")
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def cmc(results: Mapping[str, Any]) -> Figure | None:
    if not results["results"]:
        return None
    figure = _panels(len(results["results"]))
    for axes, trained, untrained in zip(figure.axes, results["results"], results["untrained"], strict=True):
        for name, entry, style in (("trained", trained, ".-"), ("untrained", untrained, "--")):
            axes.plot(range(1, len(entry["cmc"]) + 1), [100 * share for share in entry["cmc"]], style, label=name)
        axes.set(title=trained["mode"], xlabel="rank", ylabel="queries found (%)", ylim=(0, 102), xticks=(1, 5, 10, 20))
    figure.axes[0].legend()
    return figure


def _panels(count: int, across: int = 3) -> Figure:
    rows, columns = -(-count // across), min(count, across)
    figure = Figure(figsize=(11.4 * columns / across, 2.8 * rows))
    for number in range(count):
        figure.add_subplot(rows, columns, number + 1).xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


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
