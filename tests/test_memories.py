import pytest
import torch
import torch.nn.functional as F

import references
from reidkit.memories import ClusterMemory, HybridMemory, write_in_order
from support import assert_near, golden


@pytest.mark.parametrize(("rule", "after"), [("each", "memory_after"), ("hard", "memory_after_hard")])
def test_cluster_memory_matches_the_published_code_at_a_larger_capacity(rule, after, device):
    data = golden("cluster_memory")
    count, width = data["memory"].shape
    memory = ClusterMemory(count + 9, width, temperature=data["temperature"], momentum=data["momentum"], rule=rule)
    memory.reset(F.normalize(torch.randn(count + 5, width)))
    memory.reset(data["memory"])
    features, labels = data["features"].to(device).requires_grad_(), data["labels"].to(device)
    loss = memory.to(device)(features, labels)
    loss.backward()
    assert_near(loss, data["loss"])
    assert_near(features.grad, data["grad"])
    assert_near(memory.bank[:count], data["memory"], 0)
    memory.update(features, labels)
    assert_near(memory.bank[:count], data[after])


def test_the_mean_rule_writes_each_cluster_once():
    bank, features, labels = (
        F.normalize(torch.randn(4, 8)),
        F.normalize(torch.randn(5, 8)),
        torch.tensor([2, 0, 2, 2, 0]),
    )
    memory = ClusterMemory(4, 8, momentum=0.3, rule="mean")
    memory.reset(bank)
    memory.update(features, labels)
    assert_near(memory.bank, references.writes(bank, [0, 2], [features[labels == k].mean(dim=0) for k in (0, 2)], 0.3))


def hybrid(data, bank, labels):
    memory = HybridMemory(*bank.shape, temperature=data["temperature"], momentum=data["momentum"])
    memory.bank.copy_(bank)
    memory.labels.copy_(labels)
    return memory


def test_hybrid_memory_matches_the_published_code(device):
    data = golden("hybrid_memory")
    memory = hybrid(data, data["memory"], data["memory_labels"]).to(device)
    features, rows = data["features"].to(device).requires_grad_(), data["indexes"].to(device)
    loss = memory(features, rows)
    loss.backward()
    memory.update(features, rows)
    assert_near(loss, data["loss"])
    assert_near(features.grad, data["grad"])
    assert_near(memory.bank, data["memory_after"])


def test_hybrid_memory_with_source_classes_matches_the_published_code():
    data = golden("hybrid_memory")
    classes = len(data["source_memory"])
    labels = torch.cat([torch.arange(classes), data["memory_labels"] + classes])
    memory = hybrid(data, torch.cat([data["source_memory"], data["memory"]]), labels)
    batches = {
        "source": (data["source_features"].requires_grad_(), data["source_labels"]),
        "target": (data["features"].requires_grad_(), data["indexes"] + classes),
    }
    for domain, (features, rows) in batches.items():
        loss = memory(features, rows)
        loss.backward()
        assert_near(loss, data[f"uda_loss_{domain}"])
        assert_near(features.grad, data[f"uda_grad_{domain}"])
    memory.update(*(torch.cat(column) for column in zip(*batches.values(), strict=True)))
    assert_near(memory.bank, data["uda_memory_after"])


@pytest.mark.parametrize("momentum", [0.0, 0.1, 0.2, 0.33, 0.6, 1.0])
@pytest.mark.parametrize("distinct", [1, 3, 50])
def test_batched_writes_equal_one_at_a_time_however_often_a_row_repeats(momentum, distinct):
    bank, features = F.normalize(torch.randn(50, 3).double()), F.normalize(torch.randn(90, 3).double())
    rows = torch.randint(distinct, (90,))
    expected = references.writes(bank, rows, features, momentum)
    write_in_order(bank, rows, features, momentum)
    assert_near(bank, expected, 2e-8)
