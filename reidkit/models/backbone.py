"""What an encoder and an optimiser ask of a backbone."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor, nn

from reidkit.errors import UsageError
from reidkit.models.heads import Tokens


class Backbone(nn.Module):
    """A stem followed by stages. A plugin's backbone subclasses this, and defines `stem`, `widths` and `forward`."""

    stem: nn.Module
    infrared_stem: nn.Module
    """A two-stream encoder adds this copy of the stem."""
    widths: Sequence[int]
    """The channels of the stem's output, if it makes features, then of each stage's."""
    imagenet: str | None = None
    """The Hugging Face repository whose model.safetensors holds its pretrained weights."""
    heads: tuple[str, ...] = ()
    """The prefixes of the tensors that a file may hold and an encoder has no use for, such as a classifier's."""

    def forward(self, stem_output: Tensor) -> list[Tensor]:
        """Return the (N, C, H, W) feature map after each stage."""
        raise NotImplementedError

    def select(self, layers: Sequence[int], tokens: Tokens) -> list[int]:
        """Prepare to serve these layers, or the last if none is named, and return their places in `widths`.

        A backbone may drop all that lies beyond the deepest of them. A second, equal call changes nothing.
        """
        if tokens != "patches":
            raise UsageError("This backbone has no class token. Set model.tokens=patches.")
        if max(layers, default=0) >= len(self.widths):
            raise UsageError(f"model.layers names layer {max(layers)}, and the last is {len(self.widths) - 1}.")
        return list(layers) or [len(self.widths) - 1]

    def depths(self) -> dict[str, int]:
        """Return the layer of each named parameter. The stems are layer 0, and each other child is one more."""
        stages = [name for name, _ in self.named_children() if name not in ("stem", "infrared_stem")]
        numbers = {name: number for number, name in enumerate(stages, start=1)}
        return {name: numbers.get(name.partition(".")[0], 0) for name, _ in self.named_parameters()}

    def blocks(self) -> list[nn.Module]:
        """Return the parts that may be computed again from their inputs, which they must not change in place.

        By default these are the stems and the items of each stage.
        """
        return [block for child in self.children() for block in blocks_of(child)]

    def undecayed(self) -> list[Tensor]:
        """Return the parameters, such as position embeddings, that weight decay treats as it does biases."""
        return []

    def rename(self, key: str) -> str:
        """Return this module's name for a tensor of a pretrained file."""
        return key

    def adapt(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a pretrained file's tensors under this module's names and in its shapes."""
        return {self.rename(key): tensor for key, tensor in tensors.items()}

    def add_non_local(self, width: int) -> None:
        """Insert AGW's non-local blocks, with `width` inner channels."""
        raise UsageError("Only ResNets can take non-local blocks. Set model.non_local=0.")


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or the blocks within it if it is a container of such. A single layer has nothing to compute again."""
    parts = list(module.children())
    is_stage = isinstance(module, nn.Sequential) and all(any(True for _ in part.children()) for part in parts)
    if is_stage or isinstance(module, nn.ModuleList | nn.ModuleDict) or "blocks" in module._modules:
        yield from (block for part in parts for block in blocks_of(part))
    elif parts and any(True for _ in module.parameters()):
        yield module
