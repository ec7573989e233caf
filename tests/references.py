"""Slow, obvious versions of the fast routines, written from the formulas."""

import numpy as np
import torch
import torch.nn.functional as F


def jaccard(features, k1, k2, variant, visible=None):
    """The dense Jaccard distance, and the scaled distance that its weights use.

    Given the number of `visible` rows, it is BMIL's balanced distance.
    """
    x = features.double().numpy()
    count = len(x)
    distance = np.maximum(2 - 2 * (x[:, None] * x).sum(axis=2), 0)
    ranking = [sorted(range(count), key=lambda j, i=i: (j != i, distance[i, j], j)) for i in range(count)]
    length = k1 + 1 if variant == "classic" else k1
    half = min(round(k1 / 2) + 1, length)
    delta = distance / np.maximum(distance.max(axis=1, keepdims=True), 1e-12) if variant == "classic" else distance

    def balanced(order, each):
        kept = [j for j in order if j < visible][:each] + [j for j in order if j >= visible][:each]
        return [j for j in order if j in kept]

    averaged = [order[:k2] if visible is None else balanced(order, k2) for order in ranking]
    if visible is not None:
        ranking = [balanced(order, k1 // 2) for order in ranking]

    def mutual(i, n):
        return {j for j in ranking[i][:n] if i in ranking[j][:n]}

    weights = np.zeros((count, count))
    for i in range(count):
        base = mutual(i, length)
        accepted = [each for c in base if 3 * len((each := mutual(c, half)) & base) > 2 * len(each)]
        members = sorted(base.union(*accepted))
        weights[i, members] = np.exp(-delta[i, members]) / np.exp(-delta[i, members]).sum()
    vectors = np.stack([weights[averaged[i]].mean(axis=0) for i in range(count)])
    overlap = np.minimum(vectors[:, None], vectors).sum(axis=2)
    return np.maximum(0, 1 - overlap / (2 - overlap)), delta


def retrieval(distance, query_ids, gallery_ids, query_cameras, gallery_cameras, protocol):
    """The rank, AP and INP of each valid query."""
    rows = []
    for row, person, camera in zip(distance.tolist(), query_ids.tolist(), query_cameras.tolist(), strict=True):
        ranked = []
        for entry in sorted(range(len(row)), key=row.__getitem__):
            other, place = int(gallery_ids[entry]), int(gallery_cameras[entry])
            same_view = (other, place) == (person, camera)
            rules = {"sysu": camera == 3 and place == 2, "llcm": same_view, "market": same_view or other == -1}
            if not rules.get(protocol):
                ranked.append(other)
        positions = [position for position, other in enumerate(ranked, start=1) if other == person]
        if positions:
            rank = 1 + len(set(ranked[: positions[0] - 1])) if protocol in ("sysu", "llcm") else positions[0]
            precision = np.mean([found / position for found, position in enumerate(positions, start=1)])
            rows.append((rank, precision, len(positions) / positions[-1]))
    return np.array(rows)


def writes(bank, rows, features, momentum):
    bank = bank.clone()
    for row, feature in zip(rows, features, strict=True):
        bank[row] = F.normalize(momentum * bank[row] + (1 - momentum) * feature, dim=0)
    return bank


def sinkhorn(log_kernel, iterations):
    """Every iteration in the log domain."""
    items, classes = log_kernel.shape
    log_rows = torch.full((items, 1), -np.log(items), dtype=torch.float64)
    for _ in range(iterations):
        log_columns = -np.log(classes) - (log_kernel + log_rows).logsumexp(dim=0, keepdim=True)
        log_rows = -np.log(items) - (log_kernel + log_columns).logsumexp(dim=1, keepdim=True)
    return (log_kernel + log_rows + log_columns).exp()
