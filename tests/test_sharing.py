"""How processes share a batch, with threads in their place."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

import kornia.augmentation as K
import pytest
import torch
from torch import nn

from reidkit.augmentation import STANDARD_VIEW, Erase, Grayscale, Jitter, Normalize
from reidkit.data import ImageSet
from reidkit.models.batch_norm import GroupedBatchNorm, Grouping
from reidkit.models.groups import group_shares, own_part
from reidkit.training import Draw, method
from reidkit.utils.distributed import World
from reidkit_channel_aug import AdaptiveGray, ChannelErase, ChannelExchange
from support import assert_near


@dataclass(frozen=True)
class Threads(World):
    barrier: Barrier = None
    offers: dict = None

    def total_(self, tensor):
        self.offers[self.rank] = tensor.clone()
        self.barrier.wait()
        tensor.copy_(sum(self.offers[rank] for rank in range(self.size)))
        self.barrier.wait()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("sizes", "shape", "affine"), [([7], (4, 3, 2), True), ([5, 3], (4,), False), ([4, 7], (4, 2, 2), True)]
)
def test_shared_batch_norm_gives_one_process_its_outputs_gradients_and_statistics(sizes, shape, affine, dtype):
    layer = GroupedBatchNorm(nn.BatchNorm2d(4, affine=affine), Grouping(sizes))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    inputs, gradient = (3 + torch.randn(sum(sizes), *shape)).to(dtype), torch.randn(sum(sizes), *shape).to(dtype)
    if inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    barrier, offers = Barrier(3, timeout=20), {}

    def passes(layer, inputs, gradient):
        outputs = layer(inputs.requires_grad_())
        return outputs.detach(), *torch.autograd.grad(outputs, [inputs, *layer.parameters()], gradient)

    def share(rank):
        own, world = copy.deepcopy(layer), Threads(rank, 3, barrier=barrier, offers=offers)
        (rows,), (own.grouping.sizes,) = own_part([torch.arange(len(inputs))], [sizes], world)
        own.grouping.world = world
        return own, rows, passes(own, inputs[rows], gradient[rows])

    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(share, range(3)))
    expected, rounding = passes(layer.double(), inputs.double(), gradient.double()), 4 * torch.finfo(dtype).eps + 1e-5
    for own, rows, results in shares:
        torch.testing.assert_close(own.state_dict(), layer.state_dict(), check_dtype=False)
        for result, whole in zip(results[:2], expected, strict=False):
            assert result.dtype == dtype
            assert_near(result.double(), whole[rows], rounding * float(whole.abs().max()))
    for place in range(2, len(expected)):
        assert_near(sum(results[place] for *_, results in shares), expected[place], 4 * rounding)


class Rolled(Erase):
    def apply_transform(self, input, params, flags, transform=None):
        return input.roll(1, 0)


VIEW = (Jitter(), Grayscale(), *STANDARD_VIEW)
VIEWS = {
    "ours": VIEW,
    "channels": (Normalize(), ChannelErase(), AdaptiveGray(), ChannelExchange(0.5)),
    "noise": (K.RandomGaussianNoise(), *VIEW),
    "across images": (*VIEW, Rolled(p=1)),
}


def flipped_in_place(first, second):
    joined = torch.cat([first, second])
    first.mul_(2)[0] = 0
    return torch.cat([joined, first, joined.copy_(joined.flip(3))])


USES = {
    "joined": lambda first, second: torch.cat([torch.cat((second, first), dim=0), second]),
    "mixed": lambda first, second: first.lerp(second.roll(1, 0), 0.3),
    "side by side": lambda first, second: torch.cat([first, second], 3),
    "through numpy": lambda first, second: torch.cat([torch.from_numpy(first.numpy()), copy.deepcopy(second)]),
    "in place": flipped_in_place,
}


def own_images(monkeypatch, view, use, world, seen_as):
    """Three steps' rows for `world`, from a process that thinks itself part of `seen_as`, and a further draw."""
    torch.manual_seed(0)
    monkeypatch.setattr(method, "current_world", lambda: seen_as)
    images = ImageSet(torch.randint(256, (20, 12, 6, 3)).byte(), torch.zeros(20), "visible", torch.device("cpu"))
    # Four images, as many as the jitter has steps.
    draws, results = [Draw(images, view, each, each) for each in torch.randint(20, (2, 3, 4))], []
    for parts in zip(*(draw.parts() for draw in draws), strict=True):
        batch = use(*(part.images for part in parts)).contiguous(memory_format=torch.channels_last)
        results += [own_part([batch], group_shares([len(batch)], size), world)[0] for size in (4, 0, 0)]
    return results, torch.rand(1)


@pytest.mark.parametrize(("view", "use"), [*((view, "joined") for view in VIEWS), *(("ours", use) for use in USES)][1:])
def test_a_process_gets_the_images_of_one_process_whatever_the_view_and_the_method(monkeypatch, view, use):
    for world in (World(0, 2), World(1, 2), World(1, 3)):
        shared, whole = (own_images(monkeypatch, VIEWS[view], USES[use], world, each) for each in (world, World()))
        torch.testing.assert_close(shared, whole)


def test_a_process_reads_only_its_own_images_of_joined_parts(monkeypatch):
    batches, read = ImageSet.batches, []
    monkeypatch.setattr(
        ImageSet, "batches", lambda *given: (read.append(len(each)) or each for each in batches(*given))
    )
    results, _ = own_images(monkeypatch, VIEW, USES["joined"], World(1, 2), World(1, 2))
    assert sum(read) == sum(len(images) for (images,) in results) == 3 * 3 * 6
