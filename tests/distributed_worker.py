"""One process of a world. It runs the commands in a JSON file, and stores what it holds after each stage."""

import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file

from reidkit.augmentation import Flip
from reidkit.cli import main
from reidkit.registry import Registry
from reidkit.training.loop import Loop
from support import TinyBackbone


def run(commands):
    registry, fit, rank, seen = Registry.discover(), Loop.fit, os.environ["RANK"], Counter()
    registry.add("backbone", "tiny", TinyBackbone)
    Registry.discover = lambda: registry

    def fit_and_store(self, stage, method, *args):
        fit(self, stage, method, *args)
        state = {key: value.clone(memory_format=torch.contiguous_format) for key, value in method.state_dict().items()}
        save_file(state, f"{name}.{stage}.{rank}.state")

    def count(module, inputs, _):
        if isinstance(module, TinyBackbone):
            seen.update(images=len(inputs[0]), trained=len(inputs[0]) * module.training)
        elif isinstance(module, Flip):
            seen.update(augmented=len(inputs[0]))

    Loop.fit = fit_and_store
    torch.nn.modules.module.register_module_forward_hook(count)
    outcomes = {}
    for name, command in commands.items():
        seen.clear()
        outcomes[name] = {"status": main([word.replace("{rank}", rank) for word in command]), **seen}
    Path(f"outcomes.{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    run(json.loads(Path(sys.argv[1]).read_text()))
