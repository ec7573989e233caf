"""What the command line prints."""

import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from reidkit.data import MODALITIES
from reidkit.data.checking import Findings

METRICS = {"rank1": "Rank-1", "rank5": "Rank-5", "rank10": "Rank-10", "rank20": "Rank-20", "mAP": "mAP", "mINP": "mINP"}
QUALITY = {"r_gt": "R_gt", "r_ct": "R_ct", "p_v": "P_v", "q_v": "Q_v", "r_plq": "R_plq"}
LABEL_COLUMNS = {
    "clusters": "clusters",
    "left_out": "left out",
    "largest": "largest",
    **QUALITY,
    "accuracy": "right class",
}
LISTED = 10


def results_table(results: Mapping[str, Any]) -> str:
    if not results["results"]:
        return "There are no test images, so the accuracy is not known. The report shows what can be."
    models = {"untrained": results.get("untrained", []), results.get("setting", "trained"): results["results"]}
    rows = [
        [model, entry["mode"], entry["trials"], *(100 * entry[key] for key in METRICS)]
        for model, entries in models.items()
        for entry in entries
    ]
    table = tabulate(rows, ["model", "mode", "trials", *METRICS.values()], floatfmt=".1f")
    first = results["results"][0]
    facts = [f"{key} {first[key]}" for key in ("protocol", "gallery", "trial", "version") if key in first]
    facts += [key for key in ("reranked", "mirror") if first.get(key)]
    skipped = [
        f"\nUnder {entry['mode']}, {entry['skipped_queries']:,} queries are not scored, having no match. "
        f"The protocol excludes {entry['excluded']}."
        for entry in results["results"]
        if entry["skipped_queries"]
    ]
    origin = f", from the {results['checkpoint']}" if "checkpoint" in results else ""
    caption = f"Percent{origin}. Data {results['data']['name']}, {', '.join(facts)}."
    sentences = [f"\n{sentence}" for sentence in score_sentences(results)]
    return f"{table}\n\n{caption}{''.join(skipped + sentences)}"


def score_sentences(results: Mapping[str, Any]) -> list[str]:
    """What the table of scores leaves out."""
    return interval_sentences(results) + _open_set_sentences(results)


def _open_set_sentences(results: Mapping[str, Any]) -> list[str]:
    """One for each mode. Older results have no open-set scores."""
    return [
        f"Under {entry['mode']}, the right person is found in "
        + " and ".join(f"{share:.1%} of searches at {float(rate):.0%} false alarms" for rate, share in found.items())
        + "."
        for entry in results["results"]
        if (found := entry.get("open_set"))
    ]


def interval_sentences(results: Mapping[str, Any]) -> list[str]:
    """One for each mode. Older results have no intervals."""
    return [
        f"Under {entry['mode']}, the 95% confidence intervals over identities are "
        + " and ".join(f"{100 * low:.1f} to {100 * high:.1f} for {METRICS[key]}" for key, (low, high) in found.items())
        + "."
        for entry in results["results"]
        if (found := entry.get("intervals"))
    ]


def health_text(health: Mapping[str, Any]) -> str:
    return "\n".join([f"Health: {health['verdict']}.", *(f"  {reason}" for reason in health["reasons"])])


def comparison_table(summary: Mapping[str, Any], style: str = "text") -> str:
    """Our mean and sample deviation over each row's runs, with the published figure in brackets."""

    def cell(row: Mapping[str, Any], mode: str, metric: str) -> str:
        values = [100 * run["scores"][mode][metric] for run in row["runs"]]
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        published = row["published"].get(mode, {}).get(metric)
        return f"{statistics.mean(values):.1f}{spread}" + ("" if published is None else f" ({published:g})")

    def text(value: str) -> str:
        return re.sub(r"([\\|*_<>`\[\]])", r"\\\1", value) if style == "markdown" else value

    columns = [(mode, metric) for mode in summary["modes"] for metric in summary["metrics"]]
    rows = [
        [
            text(row["name"]),
            str(len(row["runs"])),
            *(cell(row, *column) for column in columns),
            f"{statistics.mean(run['training_seconds'] for run in row['runs']) / 60:.1f}",
        ]
        for row in summary["rows"]
    ]
    header = ["", "runs", *(text(f"{mode} {METRICS[metric]}") for mode, metric in columns), "minutes"]
    table = tabulate(
        rows, header, {"text": "simple", "markdown": "github", "latex": "latex"}[style], disable_numparse=True
    )
    caption = f"{' '.join(summary['title'].split())}. Percent, from the last epoch. Published figures are in brackets."
    if summary["overrides"]:
        caption += f" Changed from the table: {' '.join(' '.join(summary['overrides']).split())}"
    if style == "latex":
        return f"% {caption}\n" + table.replace("±", r"$\pm$")
    return f"{text(caption)}\n\n{table}"


def labels_table(labels: Mapping[str, float]) -> str:
    rows = [
        {
            "labels": modality,
            **{name: labels[key] for own, name in LABEL_COLUMNS.items() if (key := f"{modality}/{own}") in labels},
        }
        for modality in MODALITIES
        if f"{modality}/clusters" in labels
    ]
    return tabulate(rows, "keys", floatfmt=".3f")


def preview_table(rows: Sequence[Mapping[str, Any]]) -> str:
    columns = {"eps": "eps", "modality": "modality", **LABEL_COLUMNS, "page": "pictures"}
    cells = [{name: row[key] for key, name in columns.items() if row.get(key) is not None} for row in rows]
    example = shlex.quote(rows[len(rows) // 2]["csv"])
    advice = f"Beside each page is its CSV file. To train on one: labeler.name=file labeler.path={example}"
    return f"{tabulate(cells, 'keys', floatfmt='.3g')}\n\n{advice}"


def findings_table(findings: Findings) -> str:
    rows = [
        {"images": split, "found": count, **({"expected": findings.expected[split]} if findings.expected else {})}
        for split, count in findings.counts.items()
    ]
    problems = {
        "unreadable images": findings.unreadable,
        "images of one colour": findings.blank,
        "groups of duplicates": [" = ".join(group[:LISTED]) for group in findings.duplicates],
        "of those in both training and test": [" = ".join(group[:LISTED]) for group in findings.leaks],
    }
    lines = [tabulate(rows, "keys", intfmt=","), ""]
    for name, items in problems.items():
        more = [f"and {len(items) - LISTED:,} more, which --json lists"] if len(items) > LISTED else []
        lines += [f"{len(items):,} {name}", *(f"    {item}" for item in [*items[:LISTED], *more])]
    return "\n".join(lines)
