import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import references
from reidkit_mmt import MMT, radius_from_share, soft_cross_entropy, soft_triplet
from reidkit_mmt.teaching import MutualTeaching
from support import SOURCE, assert_near, blobs, combination, log


def test_soft_cross_entropy_matches_its_formula_and_spares_the_teacher():
    logits, teacher = torch.randn(2, 6, 4, requires_grad=True).unbind()
    padded = [torch.nn.functional.pad(each, (0, 2), value=-torch.inf) for each in (logits, teacher)]
    loss, expected = soft_cross_entropy(*padded), -(teacher.softmax(1) * logits.log_softmax(1)).sum() / 6
    assert_near(loss, expected)
    gradient, to_teacher = torch.autograd.grad(loss, (logits, teacher), allow_unused=True)
    assert_near(gradient, torch.autograd.grad(expected, logits)[0])
    assert to_teacher is None


def test_both_triplet_losses_match_their_formulas_at_the_students_pair():
    features, teacher, labels = *torch.randn(2, 12, 5).double(), torch.arange(12) % 4
    hard, soft = [], []
    for anchor in range(12):
        distance = (features - features[anchor]).norm(dim=1)
        positive = max((j for j in range(12) if labels[j] == labels[anchor]), key=distance.__getitem__)
        negative = min((j for j in range(12) if labels[j] != labels[anchor]), key=distance.__getitem__)
        own, taught = (
            ((g[anchor] - g[negative]).norm() - (g[anchor] - g[positive]).norm()).sigmoid() for g in (features, teacher)
        )
        hard.append(-own.log())
        soft.append(-taught * own.log() - (1 - taught) * (1 - own).log())
    assert_near(soft_triplet(features, labels), torch.stack(hard).mean())
    assert_near(soft_triplet(features, labels, teacher), torch.stack(soft).mean())


@pytest.mark.parametrize("share", [0.0001, 0.02, 0.9])
def test_the_radius_is_the_mean_of_the_smallest_non_zero_distances(share):
    features = torch.nn.functional.normalize(blobs(90, 12, noise=0.2).double())
    distances = references.jaccard(features, 6, 3, "classic")[0][np.triu_indices(90, 1)]
    positive = np.sort(distances[distances > 1e-6])
    assert len(positive) < len(distances)
    assert radius_from_share(features, share, k1=6, k2=3) == pytest.approx(
        positive[: max(1, round(share * len(positive)))].mean()
    )


def test_pretraining_warms_up_as_published():
    rates = [MMT().pretraining.optimizer.rate(epoch) / 3.5e-4 for epoch in (0, 9, 10, 40, 70)]
    assert rates == pytest.approx([0.01, 0.901, 1, 0.1, 0.01])


def test_teachers_average_parameters_but_not_statistics_and_adam_restarts(train, monkeypatch):
    update, betas = MutualTeaching.update, []

    def spy(self, batch, output):
        before = copy.deepcopy((self.teachers, self.teacher_classifiers))
        update(self, batch, output)
        betas.append(beta := min(1 - 1 / (len(betas) + 1), 0.7))
        assert_near(self.teacher_classifiers, beta * before[1] + (1 - beta) * self.classifiers)
        for old, new, student in zip(before[0], self.teachers, self.students, strict=True):
            for name, value in new.named_parameters():
                assert_near(value, beta * old.get_parameter(name) + (1 - beta) * student.get_parameter(name))
            assert new.training and torch.equal(new.neck.running_mean, old.neck.running_mean)
        assert not torch.equal(*(student.backbone.stem[0].weight for student in self.students))

    monkeypatch.setattr(MutualTeaching, "update", spy)
    run = train(*combination("mmt", "otla"), "labeler.teacher_momentum=0.7", "labeler.steps=3")
    assert len(betas) == 6
    assert load_file(run / "checkpoints" / "labeler-visible.safetensors")["adam.classifiers.step"] == 3


def test_two_checkpoints_replace_the_source_set_and_eps_is_set_once(train):
    models = [train("labeler.name=truth", f"seed={seed}", name=str(seed)) / "model.safetensors" for seed in (1, 2)]
    options = [option for option in combination("mmt", "otla") if option not in SOURCE]
    run = train(
        *options, f"labeler.checkpoints=[{models[0]},{models[1]}]", "labeler.eps=null", "labeler.pair_share=0.03"
    )
    assert {entry["stage"] for entry in log(run)} == {"labeler-visible", "train"}
    (eps,) = {entry["eps"] for entry in log(run, "labeler-visible")}
    assert 0 < eps < 1
