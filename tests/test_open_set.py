import numpy as np
import pytest

from reidkit.evaluation import evaluate


def by_definition(distance, right, usable, rate):
    """Try every threshold, and keep the best share among those with few enough false alarms."""
    distance = np.where(usable, distance, np.inf)
    strangers, scored = np.where(right, np.inf, distance).min(axis=1), (right & usable).any(axis=1)
    first = right[np.arange(len(right)), distance.argmin(axis=1)]
    return max(
        (first & (distance.min(axis=1) <= threshold))[scored].mean()
        for threshold in [-np.inf, *np.unique(distance[usable])]
        if (strangers <= threshold).sum() / len(strangers) <= rate
    )


@pytest.mark.parametrize("protocol", ["regdb", "llcm"])
@pytest.mark.parametrize(("queries", "decimals"), [(300, 2), (230, 1), (40, 2)])
def test_open_set_scores_follow_their_definition(protocol, queries, decimals):
    rng = np.random.default_rng(queries)
    asked, offered = rng.integers(24, size=queries), rng.integers(20, size=50)
    cameras = rng.integers(1, 4, size=queries), rng.integers(1, 4, size=50)
    right = asked[:, None] == offered
    distance = (rng.normal(size=right.shape) - 2.5 * right).round(decimals)
    usable = ~(right & (cameras[0][:, None] == cameras[1]) & (protocol == "llcm"))
    tags = {"query_ids": asked, "gallery_ids": offered, "query_cameras": cameras[0], "gallery_cameras": cameras[1]}
    scores = evaluate(distance=distance, protocol=protocol, **tags)
    assert scores.open_set == {rate: by_definition(distance, right, usable, rate) for rate in (0.01, 0.1)}
    assert scores.skipped and 0 < scores.open_set[0.01] < scores.open_set[0.1] < scores.cmc[0]
