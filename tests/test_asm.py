import copy
import itertools

import pytest
import torch
import torch.nn.functional as F

import references
from reidkit.labels import least_typical
from reidkit.memories import ClusterMemory
from reidkit.utils import arrays
from reidkit_asm import ADCA, AugmentedMatching, ProgressiveMatching
from reidkit_asm.adca import count_votes, greedy_pairs
from reidkit_asm.asm import ASM, SoftLabels
from reidkit_asm.linking import OTHER, matched_loss
from reidkit_asm.pgm import PGM
from support import assert_near, blobs, combination

PLAIN = torch.tensor([[0.6, 0.5], [0.5, 0.45], [0.1, 0.4]])
AUGMENTED = torch.tensor([[0.2, 0.7], [0.6, 0.1], [0.1, 0.3]])


def test_matching_gives_the_worked_example():
    pgm, cam = ProgressiveMatching(), AugmentedMatching()
    assert (pgm(PLAIN).tolist(), pgm(PLAIN.T).tolist()) == ([0, 1, 1], [0, 1])
    assert_near(cam.fuse(PLAIN, AUGMENTED), [[0.4226, 0.4885], [0.4720, 0.3732], [0.2887, 0.3964]], 5e-5)
    assert (cam(PLAIN, AUGMENTED).tolist(), cam(PLAIN.T, AUGMENTED.T).tolist()) == ([1, 0, 1], [1, 0])


@pytest.mark.parametrize(("few", "many"), [(1, 1), (1, 4), (3, 3), (2, 7), (4, 5)])
def test_matching_covers_any_shape_and_its_first_round_is_the_cheapest(few, many):
    scores = torch.rand(few, many)
    forward, backward = ProgressiveMatching()(scores), ProgressiveMatching()(scores.T)
    cheapest = min(itertools.permutations(range(many), few), key=lambda p: (-scores[range(few), p]).exp().sum())
    assert forward.tolist() == list(cheapest)
    assert backward[forward].tolist() == list(range(few))
    assert set(backward.bincount().tolist()) <= {many // few, -(-many // few)}


@pytest.mark.parametrize(
    ("alpha", "expected"), [(0.5, [[1, 0], [0.5, 0.5], [0.25, 0.75]]), (1.0, [[1, 0], [0, 1], [0, 1]])]
)
def test_soft_labels_follow_the_worked_example_and_ties_go_to_the_newest_match(alpha, expected):
    labels = SoftLabels(1, 2, alpha)
    for match, shares in zip((0, 1, 1), expected, strict=True):
        labels.blend(torch.tensor([match]))
        assert (labels.shares.tolist(), labels.likeliest.tolist()) == ([shares], [match])


def test_the_soft_and_hard_losses_give_the_worked_example():
    labels, centres, outlying = SoftLabels(1, 2, 0.5), ClusterMemory(5, 2), ClusterMemory(2, 2)
    for match in (0, 1, 1):
        labels.blend(torch.tensor([match]))
    centres.reset(torch.tensor([[0.8, 0.6], [0.6, 0.8]]))
    outlying.reset(torch.tensor([[0.6, 0.8], [0.28, 0.96]]))
    feature = torch.tensor([[1.0, 0.0]])
    assert_near(labels.loss(centres.logits(feature), torch.tensor([0])), 3.0181, 1e-4)
    assert_near(matched_loss(outlying.logits(feature), labels.likeliest), 6.4017, 1e-4)


def test_the_least_typical_member_matches_a_loop():
    features, labels, centres = blobs(50, 4), torch.randint(-1, 4, (50,)), blobs(4, 4)
    expected = [min(features[labels == k], key=centres[k].dot) for k in range(4)]
    assert torch.equal(least_typical(features, labels, centres), torch.stack(expected))


def test_votes_match_a_count_and_pairs_are_taken_greedily(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 100)
    (first, second), rows, columns = (
        blobs(70, 3).split([40, 30]),
        torch.randint(-1, 4, (40,)),
        torch.randint(-1, 3, (30,)),
    )
    expected = [[int((first[rows == k] @ second[columns == c].T >= 0.5).sum()) for c in range(3)] for k in range(4)]
    assert count_votes(first, rows, second, columns, 0.5).tolist() == expected
    assert greedy_pairs(torch.tensor([[9, 8, 0], [7, 1, 0], [0, 0, 0]])).tolist() == [[0, 0], [1, 1]]
    assert greedy_pairs(torch.zeros(2, 2).long()).shape == (0, 2)


def steps_of(method_class, train, monkeypatch, *options):
    """For each step: the memories before, the method's output, and the memories after."""
    update, steps = method_class.update, []

    def spy(self, batch, output):
        before = copy.deepcopy(self.state_dict())
        update(self, batch, output)
        encoded = {name: (F.normalize(features), labels) for name, (features, labels) in output.features.items()}
        steps.append((before, encoded, output.losses, copy.deepcopy(self.state_dict())))

    monkeypatch.setattr(method_class, "update", spy)
    train(*options)
    assert len(steps) == 6
    return steps


def contrast(state, modality, features, targets):
    rows = state[f"{modality}.memory.bank"][state[f"{modality}.memory.active"]]
    return F.cross_entropy(features @ rows.T / 0.05, targets)


def test_pgm_trains_one_direction_an_epoch_and_writes_across_first(train, monkeypatch):
    steps = steps_of(PGM, train, monkeypatch, *combination("dbscan", "pgm"), "method.memory.rule=each")
    for number, (before, encoded, losses, after) in enumerate(steps):
        turn = number // 2 % 2
        anchor, other = list(OTHER.items())[turn]
        (features, labels), (own, own_labels) = encoded[anchor], encoded[other]
        targets = before["matches"][turn][labels]
        assert_near(losses["cross"], contrast(before, other, features, targets), 1e-4)
        assert_near(losses[other], contrast(before, other, own, own_labels), 1e-4)
        both = references.writes(before[f"{other}.memory.bank"], [*targets, *own_labels], [*features, *own], 0.2)
        assert_near(after[f"{other}.memory.bank"][:-1], both[:-1])
        alone = references.writes(before[f"{anchor}.memory.bank"], labels, features, 0.2)
        assert_near(after[f"{anchor}.memory.bank"][:-1], alone[:-1])


def test_asm_follows_its_formulas_on_frozen_labels(train, monkeypatch):
    steps = steps_of(ASM, train, monkeypatch, *combination("dbscan", "asm"))
    for before, encoded, losses, after in steps:
        soft = hard = 0
        for index, (modality, other) in enumerate(OTHER.items()):
            (features, labels), centres = encoded[modality], before[f"{modality}.memory.bank"]
            assert torch.equal(before[f"{modality}.labels"], steps[0][0][f"{modality}.labels"])
            soft += contrast(before, other, features, before[f"state.{index}.shares"][labels])
            hard += F.cross_entropy(
                features @ before[f"state.{3 - index}.bank"].T / 0.05, before["matches"][index][labels]
            )
            clusters = labels.unique()
            hardest = [min(features[labels == k], key=centres[k].dot) for k in clusters]
            means = [features[labels == k].mean(dim=0) for k in clusters]
            outlying = f"state.{2 + index}.bank"
            assert_near(after[outlying], references.writes(before[outlying], clusters, hardest, 0.2))
            assert_near(after[f"{modality}.memory.bank"], references.writes(centres, clusters, means, 0.2))
        assert_near(torch.stack([losses["soft"], losses["hard"]]), torch.stack([soft, hard]), 1e-4)
    assert len(encoded["visible"][0]) == 2 * len(encoded["infrared"][0])


def test_adca_blends_each_joined_visible_row_towards_its_infrared_one(train, monkeypatch):
    plan, joined = ADCA.plan, []

    def spy(self, *arguments):
        features, drawn = self.extract(), plan(self, *arguments)
        (visible, infrared), (first, second) = self.modalities.values(), features.values()
        rows, columns = (
            torch.stack([F.normalize(each[labels == k].mean(dim=0), dim=0) for k in range(8)])
            for each, labels in ((first, visible.labels), (second, infrared.labels))
        )
        for row, column in greedy_pairs(count_votes(first, visible.labels, second, infrared.labels, 0.5)):
            rows[row] = 0.1 * rows[row] + 0.9 * columns[column]
            joined.append(row)
        assert_near(visible.memory.bank[:8], rows)
        assert_near(infrared.memory.bank[:8], columns)
        return drawn

    monkeypatch.setattr(ADCA, "plan", spy)
    train(*combination("truth", "adca"), "labeler.epochs=0", "train.epochs=2")
    assert len(joined) >= 8
