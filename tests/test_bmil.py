import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import references
from reidkit.utils import arrays
from reidkit_bmil import PrototypeMemory, balanced_graph
from reidkit_bmil.training import BMIL
from support import assert_near, blobs, combination, dense, log


@pytest.mark.parametrize(
    ("visible", "infrared", "k1", "k2"), [(70, 50, 30, 6), (9, 40, 12, 3), (8, 6, 30, 6), (20, 20, 4, 5)]
)
def test_the_balanced_distance_matches_its_formula(visible, infrared, k1, k2, monkeypatch, device):
    monkeypatch.setattr(arrays, "BLOCK_ELEMENTS", 700)
    features = F.normalize(
        blobs(visible + infrared, 5).double() + (torch.arange(visible + infrared) < visible)[:, None] / 4
    )
    graph = balanced_graph(*features.to(device).split([visible, infrared]), k1=k1, k2=k2, eps=1 - 1e-7)
    assert_near(dense(graph), references.jaccard(features, k1, k2, "cluster", visible)[0], 1e-6)


@pytest.mark.parametrize("candidates", [4, 50])
def test_the_global_loss_and_update_match_their_formulas(candidates):
    rows = torch.tensor([0, 0, 1, 2, 2, 5, 6, 7, 7, 9, -1, -2])
    memory, members = PrototypeMemory(8, 16, candidates=candidates), blobs(12, 3)
    memory.reset(members, rows)
    assert_near(memory.means.bank[7], F.normalize(members[7:9].sum(dim=0), dim=0))

    features, written = blobs(5, 3), torch.tensor([0, 7, 0, 7, 2])
    bank, used = memory.means.bank.clone(), written.unique()
    memory.update(features, written)
    assert_near(
        memory.means.bank, references.writes(bank, used, [features[written == k].mean(dim=0) for k in used], 0.1)
    )
    assert_near(
        memory.hard.bank,
        references.writes(bank, used, [min(features[written == k], key=bank[k].dot) for k in used], 0.1),
    )

    features, clusters, terms = blobs(5, 3).requires_grad_(), torch.arange(5), []
    for prototypes in (memory.means.bank, memory.hard.bank):
        for scores, cluster in zip(F.normalize(features) @ prototypes.T / 0.05, clusters, strict=True):
            own = [row for row in (0, 1, 2, 5, 6, 7, 9) if row // 2 == cluster]
            others = sorted({0, 1, 2, 5, 6, 7, 9} - set(own), key=(-scores).tolist().__getitem__)
            terms.append(scores[(own + others)[:candidates]].logsumexp(dim=0) - scores[own].mean())
    loss, expected = memory(features, clusters), torch.stack(terms).mean()
    assert_near(loss, expected)
    assert_near(*(torch.autograd.grad(each, features)[0] for each in (loss, expected)))


def test_an_iteration_is_two_optimiser_steps_and_the_halves_are_disjoint(train, monkeypatch):
    monkeypatch.setattr(BMIL, "finish", lambda self: None)
    run = train(*combination("dbscan", "bmil"))
    state = load_file(run / "checkpoints" / "train.safetensors")
    assert state["adam.encoder.neck.weight.step"] == 2 * 3 * 2
    own, joint = state["method.visible.labels"] >= 0, state["method.global_labels"][:64] >= 0
    assert own.any() and joint.any() and not (own & joint).any()
    assert log(run, "train")[0]["loss/global"] > 0


@pytest.mark.parametrize("hinge", [0.2, 50])
def test_only_the_loss_against_the_means_is_hinged(train, monkeypatch, hinge):
    forward, losses = BMIL.forward, []

    def spy(self, batch):
        output = forward(self, batch)
        for name, stream in self.modalities.items():
            (features, labels), active = output.features[name], stream.memory.active
            mean, hard = (
                F.cross_entropy(F.normalize(features) @ each.bank[active].T / 0.05, labels).item()
                for each in (stream.memory, self.hard[name])
            )
            assert_near(output.losses[name], (hard + max(0, mean - hinge)) / 2, 1e-4)
            losses.append((mean, hard))
        return output

    monkeypatch.setattr(BMIL, "forward", spy)
    train(*combination("truth", "bmil"), "labeler.epochs=0", "train.epochs=1", f"method.hinge={hinge}")
    assert 0.2 < losses[-1][0] < 50 and abs(losses[-1][0] - losses[-1][1]) > 1e-3
