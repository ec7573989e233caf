"""Whole runs on a pretended accelerator, which catches on a CPU the tensors that were left on the wrong device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from reidkit.utils import device as runtime
from support import PAIRS, SOURCE, combination, same_weights

AWAY = torch.device("cpu", 1)


def is_away(tensor):
    return getattr(tensor.untyped_storage(), "away", False)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf)]


def placed(result, away):
    for tensor in tensors(result):
        tensor.untyped_storage().away = away
    return result


class SecondDevice(TorchFunctionMode):
    """Marks the tensors that are sent to AWAY, and applies CUDA's rules for mixing them with the host's."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        result, given = function(*args, **kwargs), tensors((args, kwargs))
        if name == "__get__":
            return self.attribute(function.__self__.__name__, args[0], result)
        devices = [
            torch.device(each)
            for each in (*args, kwargs.get("device"))
            if isinstance(each, torch.device) or (isinstance(each, str) and each == "cpu")
        ]
        if name in ("to", "cpu"):
            away = name == "to" and (devices[0] == AWAY if devices else is_away(given[-1]))
            return result if away == is_away(result) else placed(result.clone(), away)
        if name in ("numpy", "__array__") and is_away(args[0]):
            raise TypeError("a device tensor cannot be viewed as a NumPy array")
        if name == "__deepcopy__":
            return placed(result, is_away(args[0]))
        if name in ("copy_", "__set__", "_has_compatible_shallow_copy_type", "_parse_to"):
            return result
        away = any(map(is_away, given))
        # A scalar mixes with anything, and an index may stay on the host.
        operands = tensors((args[0], args[2:])) if name in ("__getitem__", "__setitem__") else given
        if away and any(each.ndim and not is_away(each) for each in operands):
            raise RuntimeError(f"{name} mixes devices")
        return placed(result, devices[0] == AWAY) if devices else placed(result, True) if away else result

    def attribute(self, name, tensor, value):
        if name == "device":
            return AWAY if is_away(tensor) else value
        if name == "is_cpu":
            return not is_away(tensor)
        return placed(value, is_away(tensor))


def test_the_pretence_catches_what_cuda_would():
    with SecondDevice():
        host, away = torch.arange(3), torch.arange(3).to(AWAY)
        assert (away[host] + torch.arange(3, device=away.device)).cpu().numpy().tolist() == [0, 2, 4]
        for mistake in (lambda: host + away, lambda: host[away], (2 * away).numpy, lambda: torch.cat([away, host])):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


RECIPES = {
    "+".join(each): combination(*each) for each in (*PAIRS, ("truth", "asm", "truth"), ("truth", "otla", "truth"))
}
RECIPES["adapted"] = [*combination("hcd", "pgm", "asm"), *SOURCE, "evaluation.rerank=true", "evaluation.trials=1"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_never_mixes_devices(train, monkeypatch, recipe):
    options = [*RECIPES[recipe], "train.epochs=2", "train.evaluate_every=0"]
    on_host = train(*options, name="host")
    monkeypatch.setattr(runtime, "select_device", lambda name: AWAY)
    with SecondDevice():
        train(*options, "train.epochs=1")
        away = train(*options, resume=True)
    assert same_weights(on_host, away)
