"""Which parameters learn, at what share of the learning rate, and with or without weight decay."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from reidkit.models import Backbone, GroupedBatchNorm
from reidkit.optim.optimizers import Groups, Optimizer


def parameter_groups(module: nn.Module, options: Optimizer) -> Groups:
    """Return torch's groups for the trainable parameters. A group's `factor` is its share of the learning rate."""
    factors: dict[Tensor, float] = {}
    exempt: set[Tensor] = set()
    for backbone in _backbones(module):
        depths = _depths(backbone)
        top = max(depths.values(), default=0)
        factors |= {each: options.backbone_factor * options.layer_decay ** (top - n) for each, n in depths.items()}
        exempt.update(backbone.undecayed())
    groups = defaultdict(list)
    for value in module.parameters():
        if value.requires_grad:
            decays = options.decay_norms_and_biases or (value.ndim > 1 and value not in exempt)
            groups[factors.get(value, 1.0), decays].append(value)
    return [
        {"params": members, "factor": factor, **({} if decays else {"weight_decay": 0.0})}
        for (factor, decays), members in groups.items()
    ]


@contextmanager
def frozen(module: nn.Module, options: Optimizer) -> Iterator[None]:
    """Freeze the layers and batch norms that the options name, and thaw them afterwards for any later stage."""
    backbones = _backbones(module)
    early = {value for each in backbones for value, depth in _depths(each).items() if depth < options.frozen_layers}
    norms = [layer for each in backbones for layer in each.modules() if isinstance(layer, GroupedBatchNorm)]
    norms = [layer for layer in norms if options.frozen_batch_norm or layer.weight in early]
    parameters = [value for value in early if value.requires_grad]

    def freeze(on: bool) -> None:
        for value in parameters:
            value.requires_grad_(not on)
        for layer in norms:
            layer.frozen = on

    freeze(True)
    try:
        yield
    finally:
        freeze(False)


def _backbones(module: nn.Module) -> list[Backbone]:
    return [part for part in module.modules() if isinstance(part, Backbone)]


def _depths(backbone: Backbone) -> dict[Tensor, int]:
    return {backbone.get_parameter(name): depth for name, depth in backbone.depths().items()}
