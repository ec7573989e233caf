import numpy as np
import pytest
import torch
import torch.nn.functional as F

from reidkit.labels import renumber
from reidkit_hcd import Dynamics
from reidkit_hcd.labeler import DynamicContrast
from reidkit_hcd.sampler import LeastVisitedSampler
from support import blobs, combination


def mutual(similarity, k):
    tops = [set(np.argsort(-row, kind="stable")[:k]) for row in similarity]
    return np.array([[b in tops[a] and a in tops[b] for b in range(len(tops))] for a in range(len(tops))])


def prop(affinity):
    degrees = affinity.sum(axis=1) + 1e-16
    normalised = affinity / np.sqrt(np.outer(degrees, degrees))
    np.fill_diagonal(normalised, 0)
    return np.linalg.inv(np.eye(len(affinity)) - 0.99 * normalised)


def split(vectors, doubled):
    q = vectors @ vectors.T
    density = q.sum(axis=1)
    gamma = [max(q[a][density > density[a]], default=-np.inf) for a in range(len(q))]
    peaks = sorted((a for a in range(len(q)) if 0.4 < gamma[a] < 0.8), key=lambda a: -gamma[a])
    anchors = [density.argmax(), *peaks][:8]
    if len(anchors) < 2:
        return None
    affinity = np.exp(2 * (mutual(q, 30) if len(q) > 30 else 1) * (np.exp(q) if doubled else q) - 2)
    np.fill_diagonal(affinity, 0)
    return prop(affinity)[:, anchors].argmax(axis=1)


class SlowDynamics:
    """One sample and one label at a time, from the description of the method."""

    def __init__(self, bank, rows, sources):
        self.bank, self.rows, self.sources = bank, list(dict.fromkeys(rows)), sources
        self.windows = {t: np.argsort(-bank @ bank[t])[:64] for t in self.rows}
        self.grams = {t: bank[window] @ bank[window].T for t, window in self.windows.items()}
        self.best, self.changes = {}, set()

    def join(self, labels, sets):
        for members in sets:
            labels[np.isin(labels, labels[members])] = labels[members[0]]

    def update(self, sub, top):
        links = []
        for t, g in self.grams.items():
            sub[t], top[t] = sub.max() + 1, top.max() + 1
            flow = prop(np.exp(2 * g - 2) * mutual(g, 20) * (g > 0.45))[0]
            j = 1 + flow[1:].argmax() if flow[1:].any() else 0
            self.best[t] = self.windows[t][j]
            if 0 < j < 20 and flow[j] > 0.25 and self.best[t] >= self.sources:
                links.append([t, self.best[t]])
        self.join(sub, links)
        self.join(top, links)
        for t in self.rows:
            members = np.flatnonzero(sub == sub[t])
            if len(members) > 4 and (groups := split(self.bank[members], doubled=True)) is not None:
                sub[members] = sub.max() + 1 + groups
                self.changes |= {"split sub"} if len(set(groups)) > 1 else set()
        self.merge(sub, lambda t, row: top[row] == top[t], "merge sub")
        for t in self.rows:
            parts = np.unique(sub[top == top[t]])
            means = np.stack([self.bank[sub == part].mean(axis=0) for part in parts])
            if (top == top[t]).sum() > 4 and len(parts) > 2 and (groups := split(means, doubled=False)) is not None:
                for part, label in zip(parts, top.max() + 1 + groups, strict=True):
                    top[sub == part] = label
                self.changes |= {"split top"} if len(set(groups)) > 1 else set()
        self.merge(top, lambda t, row: row >= self.sources, "merge top")
        return sub, top

    def merge(self, labels, eligible, name):
        sets = []
        for t, window in self.windows.items():
            firsts = [p for p in range(1, len(window)) if labels[window[p]] not in labels[window[1:p]]]
            nodes = np.stack([self.bank[t], *(self.bank[labels == labels[window[p]]].mean(axis=0) for p in firsts)])
            affinity = np.exp(2 * nodes @ nodes.T - 2)
            np.fill_diagonal(affinity, 1)
            mask = (mutual(self.grams[t], 30) * (self.grams[t] > 0.45))[np.ix_([0, *firsts], [0, *firsts])]
            flows = zip(window[firsts], prop(affinity * mask)[0, 1:], strict=True)
            members = [t, *(row for row, flow in flows if flow > 0.25 and eligible(t, row))]
            if labels[self.best[t]] in labels[members]:
                sets.append(members)
                self.changes |= {name} if len(set(labels[members])) > 1 else set()
        self.join(labels, sets)


def test_the_update_matches_the_slow_one_through_every_kind_of_edit(device):
    changes = set()
    for count, sources, noise in ((150, 0, 0.6), (150, 10, 0.8), (30, 3, 0.5), (200, 0, 0.4)):
        bank = F.normalize(blobs(count, count // 8, noise=noise).double())
        top = torch.cat([torch.arange(sources), sources + torch.randint(4, (count - sources,))])
        sub = torch.cat([torch.arange(sources), sources + top[sources:] * 3 + torch.randint(3, (count - sources,))])
        sub = sub.unique(return_inverse=True)[1]
        for _ in range(3):
            rows = torch.randint(sources, count, (10,))
            slow = SlowDynamics(bank.numpy(), rows.tolist(), sources)
            expected = slow.update(sub.numpy().copy(), top.numpy().copy())
            sub, top = (
                each.cpu() for each in Dynamics().update(*(x.to(device) for x in (bank, sub, top, rows)), sources)
            )
            for ours, theirs in zip((sub, top), expected, strict=True):
                assert renumber(ours).tolist() == renumber(torch.from_numpy(theirs)).tolist()
                assert ours.max() < count and (renumber(ours)[:sources] == -1).all()
            assert all(len(top[sub == label].unique()) == 1 for label in sub.unique())
            changes |= slow.changes
    assert changes == {"split sub", "merge sub", "split top", "merge top"}


def test_the_sampler_prefers_the_least_visited_and_spreads_over_subclusters():
    labels, rng = torch.zeros(12).long(), np.random.default_rng(0)
    even = LeastVisitedSampler(4, 4, visits=np.zeros(12, int), subclusters=np.zeros(12, int))
    assert even(labels, torch.zeros(12), 3, rng).flatten().sort().values.tolist() == list(range(12))
    for _ in range(10):
        spread = LeastVisitedSampler(4, 4, visits=np.zeros(12, int), subclusters=np.arange(12) // 4)
        assert (spread(labels, torch.zeros(12), 1, rng)[0, 1:] // 4).sort().values.tolist() == [0, 1, 2]


@pytest.mark.parametrize("steps", [2, 15])
def test_labels_are_frozen_for_one_epoch_and_every_used_draw_is_counted(train, monkeypatch, steps):
    after_step, seen = DynamicContrast.after_step, []

    def spy(self, batch):
        before = self.memory.labels.clone()
        after_step(self, batch)
        seen.append((not torch.equal(before, self.memory.labels), int(self.visits.sum())))

    monkeypatch.setattr(DynamicContrast, "after_step", spy)
    train(*combination("hcd", "otla"), f"labeler.steps={steps}")
    edited, visits = zip(*seen, strict=True)
    assert len(seen) == 2 * steps and not any(edited[:steps]) and any(edited[steps:])
    assert visits[-1] == 2 * steps * 8
