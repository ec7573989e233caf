import numpy as np
import pytest
import torch
import torch.nn.functional as F

from reidkit.evaluation.reviewing import doubtful_pairs, estimate, random_pairs


def test_the_interval_is_wilsons_and_allows_for_unsure_answers():
    def wilson(share, count, sign, z=1.959964):
        spread = z * np.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
        return (share + z**2 / (2 * count) + sign * spread) / (1 + z**2 / count)

    found = estimate(80, 10, 10)
    assert found.rank1 == 80 / 90 and found.interval == pytest.approx((wilson(0.8, 100, -1), wilson(0.9, 100, 1)))


def test_a_random_pair_is_an_image_and_its_best_match_on_another_side():
    features, sides = F.normalize(torch.randn(60, 8)), torch.arange(60) % 3
    pairs = random_pairs(features, sides, 100, seed=1)
    assert sorted(query for query, _ in pairs) == list(range(60)) and pairs != sorted(pairs)
    for query, match in pairs:
        assert match == max((features[query] @ features[row], row) for row in range(60) if row % 3 != query % 3)[1]


def test_missing_and_wrong_links_are_asked_first():
    people, sides = torch.arange(120) // 12, torch.arange(120) % 2
    features = F.normalize(torch.eye(10)[people] + 0.05 * torch.randn(120, 10))
    # Person 0 has no link, and the links of persons 1 and 2 are crossed.
    classes = torch.where(sides == 1, torch.tensor([10, 2, 1, *range(3, 10)])[people], people)
    pairs = list(doubtful_pairs(features, sides, classes, taken={0, 1}))
    assert {tuple(people[list(pair)].tolist()) for pair in pairs[:5]} == {(0, 0), (1, 1), (2, 2), (1, 2), (2, 1)}
    rows = [row for pair in pairs for row in pair]
    assert len(rows) == len(set(rows) - {0, 1}) and all(sides[one] != sides[other] for one, other in pairs)
    assert list(doubtful_pairs(features, sides, torch.full((120,), -1), set())) == []
