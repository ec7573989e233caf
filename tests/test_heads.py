import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from safetensors.torch import save_file

from reidkit import UsageError
from reidkit.data import Preprocessing
from reidkit.inference import Embedder, Model
from reidkit.models import Architecture, Encoder, Head, ModalityCentring, PoolingHead, resnet18, statistics_kept
from reidkit.models.weights import starting_encoder
from support import TinyBackbone, assert_near


@pytest.mark.parametrize("grid", [(3, 1), (4, 2), (7, 5)])
def test_a_grid_is_adaptive_pooling_and_a_class_token_is_taken_whole(grid):
    maps, token = torch.randn(2, 3, 7, 5), torch.randn(2, 4, 1, 1)
    for name, pool in (("average", F.adaptive_avg_pool2d), ("max", F.adaptive_max_pool2d)):
        head = PoolingHead([3, 4], name, grid, class_tokens=1)
        expected = torch.cat([pool(maps, grid).permute(0, 2, 3, 1).flatten(1), token.flatten(1)], dim=1)
        assert_near(head([maps, token], None), expected)
        assert head.width == expected.shape[1]


def test_a_resnet_keeps_only_as_far_as_its_deepest_layer(tmp_path, caplog):
    save_file(torchvision.models.resnet18().state_dict(), tmp_path / "weights")
    architecture, images = Architecture(layers=(1, 2), non_local=1), torch.randn(2, 3, 32, 16)
    whole = starting_encoder(resnet18(), Architecture(non_local=1), tmp_path / "weights").eval()
    short = starting_encoder(resnet18(), architecture, tmp_path / "weights").eval()
    short.inherit({name: value for name, value in whole.state_dict().items() if "neck" not in name})
    assert not caplog.records and not any("layer3" in name or ".3_" in name for name in short.state_dict())
    assert_near(short(images).pooled, torch.cat(whole(images, levels=True).levels[1:3], dim=1))
    assert_near(Embedder(short, mirror=False)(images, "visible"), F.normalize(short(images).embedding))

    Model(short, {"name": "resnet18", "options": {}}, Preprocessing((32, 16), "bicubic"), False).save(tmp_path / "m")
    assert starting_encoder(resnet18(), architecture, tmp_path / "m").eval()(images).pooled.equal(short(images).pooled)
    with pytest.raises(UsageError, match="layer3"):
        starting_encoder(resnet18(), Architecture(), tmp_path / "m")


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"layers": (3,)}, "the last is 2"), ({"tokens": "class"}, "no class token"), ({"stripes": 3}, "of 2x1")],
)
def test_a_head_that_does_not_fit_is_refused(options, reason):
    with pytest.raises(UsageError, match=reason):
        Encoder(TinyBackbone(), Architecture(**options))(torch.randn(2, 3, 16, 8))


def test_centring_follows_each_modalitys_running_mean():
    centring, batches, means = ModalityCentring(3, momentum=0.4), torch.randn(4, 5, 3), []
    centring(batches[0], torch.zeros(5, dtype=torch.bool))
    assert_near(centring.means, batches[0].mean(dim=0).expand(2, 3))
    infrared = torch.tensor([False, True, True, False, True])
    for batch in batches[1:]:
        centred = centring(batch, infrared)
    for seen in ([batches[0], *batches[1:, ~infrared]], batches[1:, infrared]):
        mean = (seen[0].mean(dim=0) + seen[1].mean(dim=0)) / 2
        for rows in seen[2:]:
            mean = 0.6 * mean + 0.4 * rows.mean(dim=0)
        means.append(mean)
    assert_near(centred, batches[-1] - torch.stack([means[each] for each in infrared.tolist()]))
    assert_near(centring.eval()(batches[-1], infrared), centred)


def test_only_training_on_the_target_set_moves_the_centres():
    encoder, images = Encoder(TinyBackbone(), Architecture(centring=True)), torch.randn(4, 3, 16, 8)
    encoder(images, source=True)
    with torch.no_grad(), statistics_kept(encoder):
        assert_near(encoder(images).pooled.mean(dim=0), torch.zeros(24))
    assert not encoder.centring.means.any()


class Marking(Head):
    width = 25

    def forward(self, maps, infrared):
        return torch.cat([maps[0].mean(dim=(2, 3)), infrared[:, None].float()], dim=1)


def test_each_rows_modality_reaches_the_head_in_groups_and_in_a_mixed_batch(monkeypatch):
    monkeypatch.setattr(Architecture, "head", lambda self, widths: Marking())
    encoder, images = Encoder(TinyBackbone(), Architecture(two_stems=True, bn_group_size=4)), torch.randn(8, 3, 16, 8)
    assert copy.deepcopy(encoder)(images[:5], images[5:]).pooled[:, -1].tolist() == [0] * 5 + [1] * 3
    torch.nn.init.normal_(encoder.backbone.infrared_stem[0].weight)
    order = torch.randperm(8)
    apart = encoder.eval()(images[:5], images[5:]).embedding
    assert_near(encoder.mixed(images[order], order >= 5).embedding, apart[order])


@pytest.mark.parametrize("two_stems", [False, True])
def test_a_second_look_averages_each_map_with_that_of_a_larger_mirrored_copy(two_stems):
    architecture = Architecture(layers=(1,), stripes=2, columns=2, neck="none", two_stems=two_stems, second_look=1.5)
    encoder, images = Encoder(resnet18(), architecture).eval(), torch.randn(3, 3, 32, 16)

    def maps(inputs):
        return encoder.backbone(encoder.backbone.stem(inputs))[0]

    other = maps(F.interpolate(images, scale_factor=1.5, mode="bilinear").flip(3)).flip(3)
    cells = F.adaptive_avg_pool2d((maps(images) + F.interpolate(other, (8, 4), mode="bilinear")) / 2, 2)
    assert_near(encoder(images).embedding, cells.permute(0, 2, 3, 1).flatten(1))
    assert_near(encoder.mixed(images, torch.tensor([True, False, True])).embedding, encoder(images).embedding)
