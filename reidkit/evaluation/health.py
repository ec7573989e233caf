"""A verdict on a run, from figures that need no identities."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from reidkit.clustering.linking import beyond_chance
from reidkit.data import MODALITIES

MONOCHROME, COLOURED = 1.0, 2.0
"""Bounds on `colour`, in grey levels."""
LEAST_SPREAD = 1e-5
SLIGHTLY, CLEARLY = 0.03, 0.1
"""Losses of separation, which is an mAP."""

Figures = Mapping[str, float]


class Finding(NamedTuple):
    verdict: Literal["doubtful", "failed"]
    reason: str


def judge(figures: Figures, blind: str | None = None) -> dict[str, Any]:
    """Return the `health` of results.json. `blind` is the reason why there was no witness, if there was none."""
    findings = [*image_findings(figures), *_collapse_findings(figures)]
    findings += [Finding("doubtful", f"The run cannot be checked: {blind}")] if blind else _witness_findings(figures)
    findings.sort(key=lambda each: each.verdict != "failed")
    return {
        "verdict": findings[0].verdict if findings else "good",
        "reasons": [each.reason for each in findings] or [_confirmation(figures)],
        "figures": dict(figures),
    }


def image_findings(figures: Figures) -> Iterator[Finding]:
    """Yield what is wrong with the images themselves, which can be said before training."""
    if figures["visible/colour"] < MONOCHROME and figures.get("infrared/colour", 0) > COLOURED:
        yield Finding(
            "failed",
            "The visible images are monochrome and the infrared ones are coloured, so the two seem to be swapped. "
            "Swap the folders, or the manifest's modalities.",
        )
    for modality in MODALITIES:
        if figures.get(f"{modality}/frames", 0) > 0.5:
            yield Finding(
                "failed",
                f"Most {modality} images have the size and shape of whole frames. Cut out each person, and train on "
                "those crops.",
            )


def _collapse_findings(figures: Figures) -> Iterator[Finding]:
    if figures["spread"] < LEAST_SPREAD:
        yield Finding(
            "failed", "The model has collapsed: it gives all images the same embedding. Lower the learning rate."
        )
    for modality in MODALITIES:
        if (largest := figures.get(f"{modality}/largest_share", 0)) > 0.5:
            yield Finding(
                "failed",
                f"The pseudo-labels have collapsed: one cluster holds {largest:.0%} of the {modality} images. "
                "Lower labeler.eps, or the learning rate.",
            )
        if (outliers := figures.get(f"{modality}/outlier_share", 0)) > 0.5:
            yield Finding(
                "failed" if outliers == 1 else "doubtful",
                f"{outliers:.0%} of the {modality} images are in no cluster. Raise labeler.eps, or add more images "
                "of each person.",
            )


def _witness_findings(figures: Figures) -> Iterator[Finding]:
    confirmed, clusters = figures["confirmed"], figures["clusters"]
    if not beyond_chance(confirmed, clusters):
        yield Finding(
            "doubtful",
            f"A clear match in the other modality was found for {confirmed} of {clusters} clusters, which chance can "
            "give. Either few people are in both modalities, or the clusters are poor. Add images of the same people "
            "from both kinds of camera, and tighten the boxes."
            if "infrared/colour" in figures
            else f"Only {confirmed} of {clusters} clusters hold together under the starting weights, so most may mix "
            "people. Look at them in the report, and lower labeler.eps.",
        )
        return  # Pairs that chance made are no standard for the model.
    after, before = figures["separation"], figures["starting_separation"]
    if after < before - SLIGHTLY:
        yield Finding(
            "failed" if after < before - CLEARLY else "doubtful",
            f"The model is worse than its start: on the clearest matches among the training images its mAP is "
            f"{after:.0%}, and was {before:.0%}. Train for longer, or lower the learning rate.",
        )
    for key, who in {"model_agreement": "The model agrees", "link_agreement": "The run's links agree"}.items():
        if (share := figures.get(key, 1)) < 0.75:
            yield Finding(
                "failed" if share < 0.4 else "doubtful",
                f"{who} with only {share:.0%} of the clearest matches that the starting weights find. Train for "
                "longer, or give the identities of some people.",
            )


def _confirmation(figures: Figures) -> str:
    what = "have a clear match in the other modality" if "infrared/colour" in figures else "hold together"
    return (
        f"Under the starting weights, {figures['confirmed']} of {figures['clusters']} clusters {what}. On the clearest "
        f"the model has an mAP of {figures['separation']:.0%}, and its start had {figures['starting_separation']:.0%}. "
        "These are training images, so this is no measure of accuracy."
    )
