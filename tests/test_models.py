import copy

import huggingface_hub
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file

from reidkit import UsageError
from reidkit.augmentation import Normalize
from reidkit.inference import Embedder
from reidkit.models import Architecture, Encoder, folding, resnet18, resnet34, resnet50, statistics_kept
from reidkit.models.heads import PoolingHead
from reidkit.models.non_local import NonLocal
from reidkit.models.timm_backbone import TimmBackbone
from reidkit.models.weights import load_weights, starting_encoder
from support import TinyBackbone, assert_near, load_imagenet


def test_imagenet_weights_reproduce_torchvisions_network():
    backbone, reference = resnet18(last_stride=2), torchvision.models.resnet18().eval()
    load_imagenet(backbone)
    reference.load_state_dict(load_file(huggingface_hub.try_to_load_from_cache(backbone.imagenet, "model.safetensors")))
    reference.fc = torch.nn.Identity()
    images = torch.randn(2, 3, 64, 32)
    assert_near(Encoder(backbone).eval()(images).pooled, reference(images), 1e-4)


def test_resnet50_has_the_papers_widths_and_stride():
    backbone = resnet50()
    stem = backbone.stem(torch.randn(1, 3, 288, 144))
    maps = [stem, *backbone(stem)]
    assert [each.shape[1] for each in maps] == list(backbone.widths) == [64, 256, 512, 1024, 2048]
    assert maps[-1].shape[2:] == (18, 9)


def test_weights_that_do_not_fit_are_an_error_in_both_directions(tmp_path):
    for stored, backbone in (("resnet18", resnet34), ("resnet34", resnet18)):
        save_file(torchvision.models.get_model(stored).state_dict(), tmp_path / "weights.safetensors")
        with pytest.raises(UsageError, match=r"does not fit model\.backbone"):
            load_weights(backbone(), tmp_path / "weights.safetensors")


def test_a_failed_download_says_how_to_supply_a_file(monkeypatch):
    def refuse(*args):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(UsageError, match=r"timm/resnet18\.tv_in1k.*model\.weights"):
        load_weights(resnet18(), "imagenet")


@pytest.mark.parametrize("count", [8, 10])
def test_batch_norm_groups_equal_separate_devices(count):
    grouped = Encoder(TinyBackbone(), Architecture(bn_group_size=4))
    replicas = [copy.deepcopy(grouped) for _ in range(3)]
    visible, infrared = torch.randn(count, 3, 16, 8), torch.randn(4, 3, 16, 8)
    sizes = [3, 3, 2] if count == 8 else [4, 3, 3]
    shares = list(zip(replicas, visible.split(sizes), infrared.split([2, 1, 1]), strict=True))
    outputs = [replica(own, other).embedding.split([len(own), len(other)]) for replica, own, other in shares]
    expected = torch.cat([output[0] for output in outputs] + [output[1] for output in outputs])
    embedding, direction = grouped(visible, infrared).embedding, torch.randn(count + 4, 24)
    assert_near(embedding, expected, 1e-4)

    (embedding * direction).sum().backward()
    (expected * direction).sum().backward()
    torch.testing.assert_close(
        grouped.backbone.stem[0].weight.grad,
        sum(each.backbone.stem[0].weight.grad for each in replicas),
        atol=1e-3,
        rtol=1e-3,
    )
    for name, buffer in grouped.named_buffers():
        assert_near(buffer, replicas[0].get_buffer(name))


def test_statistics_kept_uses_batch_statistics_and_moves_no_average():
    encoder, images = Encoder(TinyBackbone()), torch.randn(4, 3, 16, 8)
    before = copy.deepcopy(encoder.state_dict())
    with torch.no_grad(), statistics_kept(encoder):
        assert_near(encoder(images).embedding.mean(dim=0), torch.zeros(24))
    assert all(torch.equal(value, before[name]) for name, value in encoder.state_dict().items())


def test_pooling_follows_its_formulas():
    maps = torch.rand(2, 3, 4, 5)
    gem = (maps**3).mean(dim=(2, 3)) ** (1 / 3)
    expected = {
        "average": maps.mean(dim=(2, 3)),
        "max": maps.flatten(2).max(dim=2).values,
        "gem": gem,
        "learned_gem": gem,
    }
    for name, value in expected.items():
        assert_near(PoolingHead([3], name)([maps], None), value)
        assert len(list(PoolingHead([3], name).parameters())) == (name == "learned_gem")


def test_bf16_stays_inside_the_backbone_and_the_necks_shift_is_frozen():
    encoder = Encoder(TinyBackbone(), bf16=True)
    features = encoder(torch.randn(4, 3, 16, 8), levels=True)
    assert {each.dtype for each in (features.embedding, features.pooled, *features.levels)} == {torch.float32}
    assert not encoder.neck.bias.requires_grad


@pytest.mark.parametrize("width", [1, 3])
def test_non_local_equals_its_position_by_position_form(width):
    block, maps = NonLocal(6, width), torch.randn(2, 6, 4, 3)
    assert torch.equal(block(maps), maps)
    torch.nn.init.ones_(block.norm.weight)
    theta, phi, g = block.project(maps).flatten(2).chunk(3, dim=1)
    attended = (theta.mT @ phi / 12 @ g.mT).mT.unflatten(2, (4, 3))
    assert_near(block(maps), maps + block.norm(block.restore(attended)), 1e-4)


def test_agw_adds_its_blocks_where_the_paper_has_them_and_starts_as_the_plain_network():
    backbone, images = resnet50(), torch.randn(2, 3, 32, 16)
    plain = Encoder(copy.deepcopy(backbone)).eval()
    agw = Encoder(backbone, Architecture(two_stems=True, non_local=1)).eval()
    assert list(backbone.non_local) == ["2_2", "2_3", "3_3", "3_4", "3_5"]
    torch.testing.assert_close(agw(images, images).embedding, plain(images, images).embedding)


def test_each_modality_takes_its_own_stem_alone_and_in_groups():
    encoder = Encoder(TinyBackbone(), Architecture(two_stems=True, bn_group_size=4))
    torch.nn.init.normal_(encoder.backbone.infrared_stem[0].weight)
    visible, infrared = torch.randn(2, 4, 3, 16, 8)
    halves = [encoder(*pair).embedding.chunk(2) for pair in zip(visible.chunk(2), infrared.chunk(2), strict=True)]
    assert_near(
        encoder(visible, infrared).embedding, torch.cat([half[side] for side in (0, 1) for half in halves]), 1e-4
    )
    apart = [encoder.eval()(visible).embedding, encoder(infrared=infrared).embedding]
    assert_near(encoder(visible, infrared).embedding, torch.cat(apart))
    assert not torch.allclose(encoder(infrared).embedding, apart[1])


def test_source_images_touch_only_their_own_batch_norms():
    encoder = Encoder(TinyBackbone(), Architecture(two_stems=True, bn_group_size=2))
    before = copy.deepcopy(encoder.state_dict())
    encoder.add_source_norms()
    encoder(torch.randn(4, 3, 16, 8), source=True).embedding.pow(3).sum().backward()
    torch.testing.assert_close(encoder.target_state(), dict(before), atol=0, rtol=0)
    assert encoder.neck.weight.grad is None and encoder.neck.source.weight.grad is not None
    assert encoder.neck.source.running_mean.any() and not encoder.neck.source.bias.requires_grad


def test_a_one_stem_encoder_hands_its_stem_to_both():
    one, two = Encoder(TinyBackbone()).eval(), Encoder(TinyBackbone(), Architecture(two_stems=True)).eval()
    two.inherit(one.state_dict())
    images = torch.randn(2, 3, 16, 8)
    assert_near(two(infrared=images).embedding, one(images).embedding)


@pytest.mark.parametrize(
    ("variant", "arguments"),
    [("test_efficientnet", {}), ("test_convnext", {}), ("test_vit", {"dynamic_img_size": True})],
)
def test_a_timm_model_loads_its_own_file_and_sees_its_own_standardisation(variant, arguments, tmp_path):
    reference = timm.create_model(variant, **arguments).eval()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    backbone = TimmBackbone(variant, arguments)
    encoder = starting_encoder(backbone, Architecture(), tmp_path / "weights.safetensors", bf16=False).eval()
    images, card = torch.rand(2, 3, 64, 32), reference.pretrained_cfg
    expected = reference.forward_features(torchvision.transforms.Normalize(card["mean"], card["std"])(images))
    expected = expected[:, 1:].mean(dim=1) if expected.ndim == 3 else expected.mean(dim=(2, 3))
    assert_near(encoder(Normalize()(images)).pooled, expected, 1e-4)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in encoder.modules())


def trained_looking(encoder):
    for name, value in encoder.state_dict().items():
        if value.ndim == 1:
            value.copy_(
                0.5 + torch.rand_like(value) if name.endswith(("var", "weight")) else 0.1 * torch.randn_like(value)
            )
    return encoder.eval()


@pytest.mark.parametrize("backbone", [resnet18, resnet50])
@pytest.mark.parametrize("architecture", [Architecture(stem_relu=False), Architecture(two_stems=True, non_local=1)])
def test_folded_batch_norms_give_the_same_features(device, backbone, architecture, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    encoder = trained_looking(Encoder(backbone(), architecture))
    for layer in encoder.backbone.non_local.values():
        layer.norm.weight.data *= 0.01
    encoder, images = encoder.to(device), torch.randn(3, 3, 32, 16, device=device)
    with torch.no_grad():
        wanted = torch.nn.functional.normalize(encoder(infrared=images).embedding)
        for encoder.bf16, tolerance in ((False, 1e-5), (True, 1e-2)):
            with Embedder(encoder, mirror=False).ready(3) as embedder:
                assert_near(embedder(images, "infrared"), wanted, tolerance)
            assert embedder.fast is not encoder


def test_the_fused_convolutions_are_called_as_their_schemas_say(monkeypatch):
    def plain(name):
        names = [argument.name for argument in getattr(torch.ops.aten, name).default._schema.arguments]

        def convolve(*arguments):
            given = dict(zip(names, arguments, strict=True))
            maps, shortcut = given.pop("self"), given.pop("z", 0) * given.pop("alpha", 1)
            return (torch.nn.functional.conv2d(maps, **given) + shortcut).relu()

        return convolve

    for name in ("cudnn_convolution_relu", "cudnn_convolution_add_relu"):
        monkeypatch.setattr(torch, name, plain(name))
    monkeypatch.setattr(folding, "_fuses", lambda maps: True)
    encoder, images = trained_looking(Encoder(resnet18())), torch.randn(2, 3, 32, 16)
    torch.testing.assert_close(folding.folded(encoder)(images).pooled, encoder(images).pooled, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("good_batches", [0, 2])
def test_a_network_that_overflows_when_folded_runs_as_it_is(good_batches):
    encoder, images = Encoder(resnet18()).eval(), torch.randn(2, 3, 32, 16)
    embedder = Embedder(encoder, mirror=False)
    for _ in range(good_batches):
        embedder(images, "visible")
    embedder.fast.backbone.stem[0].bias.fill_(torch.inf)
    assert_near(embedder(images, "visible"), torch.nn.functional.normalize(encoder(images).embedding))


def test_inheriting_names_the_parts_that_it_leaves_out_and_refuses_another_backbone(caplog):
    agw = Encoder(resnet18(), Architecture(pooling="learned_gem", two_stems=True, non_local=1))
    other = Encoder(resnet18(), Architecture(non_local=2))
    agw.inherit(agw.state_dict())
    assert not caplog.records
    other.inherit(agw.state_dict())
    assert "backbone.infrared_stem, backbone.non_local, pooling are left out" in caplog.text
    assert other.backbone.stem.conv1.weight.equal(agw.backbone.stem.conv1.weight)
    for state in (Encoder(TinyBackbone()).state_dict(), {"backbone.stem.conv1.weight": torch.zeros(3)}):
        with pytest.raises(UsageError, match=r"do not fit this encoder.*backbone\.stem"):
            other.inherit(state)


def test_a_files_extra_tensors_are_named_unless_they_are_the_imagenet_classifier(tmp_path, caplog):
    state, backbone = torchvision.models.resnet18().state_dict(), resnet18()
    for name, extra in (("plain", {}), ("more", {"bottleneck.weight": torch.ones(512)})):
        save_file(state | extra, tmp_path / name)
        load_weights(backbone, tmp_path / name)
        assert len(caplog.records) == len(extra)
    assert "has no bottleneck." in caplog.text
