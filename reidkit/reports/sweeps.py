"""Figures from a reproduced table. They show its first mode."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from reidkit.reports.tables import METRICS


def quality_and_accuracy(summary: Mapping[str, Any]) -> Figure:
    mode, figure = summary["modes"][0], Figure(figsize=(10, 4))
    for axes, metric in zip(figure.subplots(1, 2), ("rank1", "mAP"), strict=True):
        axes.set(xlabel="R_plq of the visible labels", ylabel=f"{METRICS[metric]}, {mode} (%)")
        for row in summary["rows"]:
            quality = [run["labels"]["visible/r_plq"] for run in row["runs"]]
            axes.scatter(quality, _percentages(row, mode, metric), label=row["name"])
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure


def sweeps(summary: Mapping[str, Any]) -> Figure | None:
    """One panel for each swept setting. Bars span a row's runs."""
    curves = defaultdict(list)
    for row in sorted((row for row in summary["rows"] if row["sweep"]), key=lambda row: row["sweep"]):
        curves[row["sweep"][0]].append(row)
    if not curves:
        return None
    mode, figure = summary["modes"][0], Figure(figsize=(4.5 * len(curves), 4))
    for axes, (name, rows) in zip(figure.subplots(1, len(curves), squeeze=False).flat, curves.items(), strict=True):
        for metric in ("rank1", "mAP"):
            values = np.array([_percentages(row, mode, metric) for row in rows])
            means = values.mean(axis=1)
            spans = np.abs([values.min(axis=1) - means, values.max(axis=1) - means])
            axes.errorbar([row["sweep"][1] for row in rows], means, spans, marker="o", label=METRICS[metric])
        axes.set(xlabel=name, ylabel=f"{mode} (%)")
        axes.legend()
    return figure


def _percentages(row: Mapping[str, Any], mode: str, metric: str) -> list[float]:
    return [100 * run["scores"][mode][metric] for run in row["runs"]]
