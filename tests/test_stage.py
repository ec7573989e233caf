"""What a method can reach through its stage, and what the loop keeps of it."""

import gc
import types
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from reidkit.data import Dataset, Record
from reidkit.training import Stage
from reidkit_otla.method import OTLA


def reachable(start):
    """Everything behind attributes, containers, partials and bound methods."""
    seen, waiting = {}, [start]
    while waiting:
        if id(each := waiting.pop()) not in seen:
            seen[id(each)] = each
            if isinstance(each, types.FunctionType):
                waiting += vars(each).values()
            elif not isinstance(each, type | types.ModuleType):
                waiting += gc.get_referents(each)
    return seen.values()


def test_no_attribute_of_a_stage_leads_to_the_identities(train, monkeypatch):
    stages, fit = [], Stage.fit
    monkeypatch.setattr(Stage, "fit", lambda self, *args, **options: stages.append(self) or fit(self, *args, **options))
    train("labeler.name=dbscan", "labeler.k1=6", "labeler.k2=2", "labeler.epochs=0", "train.epochs=1")
    assert len(stages) == 2
    assert not [each for each in reachable(stages) if type(each) in (Dataset, Record)]
    record = Record("a.jpg", 1, 1, "visible")
    assert any(each is record for each in reachable([partial(print, {"held": record}).__call__]))


@pytest.mark.parametrize("first", [torch.zeros(()), torch.zeros(0), None])
def test_a_buffer_that_is_rebound_is_stored_and_restored(train, monkeypatch, first):
    build, plan, grows = OTLA.__init__, OTLA.plan, first is None or first.ndim == 1

    def built(self, *args):
        build(self, *args)
        self.extra = nn.Module()
        self.extra.register_buffer("seen", None if first is None else first.clone())

    def planned(self, epoch, *args):
        seen = torch.zeros(0) if self.extra.seen is None else self.extra.seen
        self.extra.seen = torch.cat([seen, torch.tensor([epoch + 1.0])]) if grows else seen + epoch + 1
        return plan(self, epoch, *args)

    monkeypatch.setattr(OTLA, "__init__", built)
    monkeypatch.setattr(OTLA, "plan", planned)
    train("labeler.name=truth", "train.epochs=2")
    stored = load_file(train("labeler.name=truth", "train.epochs=3", resume=True) / "checkpoints/train.safetensors")
    assert [stored[name].tolist() for name in stored if name.endswith("extra.seen")] == [[1, 2, 3] if grows else 6]
