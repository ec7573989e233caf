import kornia.augmentation as K
import pytest
import torch
import torch.nn.functional as F
from torchvision.transforms import v2

from reidkit.augmentation import IMAGENET_MEAN, IMAGENET_STD, Erase, Flip, Grayscale, Jitter, Normalize, PadCrop
from reidkit_channel_aug import AdaptiveGray, ChannelErase, ChannelExchange
from support import assert_near


def test_pad_crop_is_a_window_of_the_padded_image(device):
    images, crop = torch.rand(200, 3, 8, 5, device=device), PadCrop(2).to(device)
    params = crop.forward_parameters(images.shape)
    corners = params["corner"].tolist()
    windows = [F.pad(image, (2,) * 4)[:, y : y + 8, x : x + 5] for image, (y, x) in zip(images, corners, strict=True)]
    assert torch.equal(crop(images, params=params), torch.stack(windows))
    assert len({tuple(corner) for corner in corners}) == 25


@pytest.mark.parametrize(("module", "expected"), [(Flip, v2.functional.horizontal_flip), (Grayscale, v2.Grayscale(3))])
def test_each_image_is_changed_or_not_by_its_own_draw(module, expected):
    images = torch.rand(400, 3, 4, 4)
    output = module(p=0.3)(images)
    changed = (output != images).flatten(1).any(dim=1)
    assert changed.float().mean() == pytest.approx(0.3, abs=0.07)
    assert_near(output[changed], expected(images[changed]), 2e-4)


def test_normalize_matches_torchvision():
    images = torch.rand(2, 3, 4, 4)
    assert_near(Normalize()(images), v2.functional.normalize(images, IMAGENET_MEAN, IMAGENET_STD))


def test_erase_fills_one_box_with_a_value_per_channel(device):
    output = Erase(p=1, fill=(1, 2, 3)).to(device)(torch.zeros(300, 3, 64, 32, device=device)).cpu()
    boxes = output[:, 0] == 1
    assert torch.equal(output, boxes[:, None] * torch.tensor([1.0, 2, 3]).view(3, 1, 1))
    heights, widths = boxes.any(dim=2).sum(dim=1), boxes.any(dim=1).sum(dim=1)
    assert torch.equal(boxes.sum(dim=(1, 2)), heights * widths)
    assert (heights * widths).min() >= 0.015 * 64 * 32 and (heights * widths).max() <= 0.42 * 64 * 32
    assert heights.max() < 64 and widths.max() < 32
    assert boxes[:, 0].any() and boxes[:, -1].any() and boxes[:, :, 0].any() and boxes[:, :, -1].any()


def test_erase_with_a_log_aspect_covers_pixels_as_torchvision_does():
    images = torch.ones(3000, 3, 24, 12)
    ours = Erase(area=(0.02, 0.33), aspect=(0.3, 3.3), log_aspect=True, fill=(0, 0, 0))(images)
    theirs = torch.stack([v2.RandomErasing()(image) for image in images])
    assert_near(ours.mean(dim=0), theirs.mean(dim=0), 0.035)
    assert_near(ours.mean(), theirs.mean(), 0.008)


def test_a_box_that_never_fits_erases_nothing():
    images = torch.rand(5, 3, 16, 8)
    assert torch.equal(Erase(p=1, area=(1, 1))(images), images)


def test_they_work_in_kornias_container_and_leave_the_input_alone():
    images = torch.rand(6, 3, 16, 8)
    before = images.clone()
    chain = K.AugmentationSequential(Grayscale(), Flip(), PadCrop(2), Normalize(), Erase())
    output = chain(images)
    assert torch.equal(images, before)
    assert torch.equal(chain(images, params=chain._params), output)


def test_jitter_matches_torchvision_step_for_step(device):
    images, jitter = torch.rand(12, 3, 6, 5, device=device), Jitter().to(device)
    images[0] = images[0, :1]
    steps = [getattr(v2.functional, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")]
    for _ in range(6):
        params = jitter.forward_parameters(images.shape)
        assert params["amounts"].abs().max() <= 0.5
        for image, output, amounts in zip(images, jitter(images, params=params), params["amounts"].T, strict=True):
            for step in params["order"].tolist():
                image = steps[step](image, float(amounts[step]) + (step < 3))
            assert_near(output, image, 5e-4)


@pytest.mark.parametrize(
    ("module", "shares"), [(ChannelExchange, [1 / 3] * 3 + [0, 0]), (AdaptiveGray, [1 / 4] * 3 + [1 / 8] * 2)]
)
def test_channel_steps_choose_for_each_image_at_the_papers_rates(module, shares, device):
    images = torch.randn(4000, 3, 2, 2, device=device)
    output = K.AugmentationSequential(module()).to(device)(images)
    gray = (images * images.new_tensor([0.2989, 0.587, 0.114])[:, None, None]).sum(dim=1, keepdim=True)
    outcomes = torch.stack(
        [(output - each).flatten(1).abs().amax(dim=1) < 1e-3 for each in (*images.split(1, 1), gray, images)]
    )
    assert (outcomes.sum(dim=0) == 1).all()
    assert_near(outcomes.float().mean(dim=1), shares, 0.025)


def test_channel_erasing_has_the_papers_fill():
    assert_near(ChannelErase(p=1)(torch.zeros(1, 3, 32, 16)).amax(dim=(0, 2, 3)), [0.4914, 0.4822, 0.4465])
