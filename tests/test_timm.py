import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file

from reidkit import UsageError, export
from reidkit.config import load_experiment
from reidkit.data import Preprocessing
from reidkit.inference import Model
from reidkit.models import Architecture, Encoder, starting_encoder
from reidkit.models.timm_backbone import TimmBackbone
from reidkit.optim import Adam, AdamW
from support import assert_near, combination

VIT = ["model.backbone=timm", "model.variant=test_vit"]


def test_a_vit_gives_stripes_and_class_tokens_at_a_size_that_is_no_multiple_of_its_patch():
    backbone, images = TimmBackbone("test_vit", {"depth": 2}).eval(), torch.randn(2, 3, 60, 24)
    tokens = backbone.net.forward_features(backbone.stem(images))
    expected = torch.cat([tokens[:, 1:5].mean(dim=1), tokens[:, 5:].mean(dim=1), tokens[:, 0]], dim=1)
    for layers in ((), (1,)):
        encoder = Encoder(backbone, Architecture(layers=layers, stripes=2, tokens="both")).eval()
        assert_near(encoder(images).pooled, expected)


def test_a_vit_exports(tmp_path):
    options = {"variant": "test_vit", "arguments": {"depth": 2}}
    encoder = Encoder(TimmBackbone(**options), Architecture(layers=(0,), stripes=2, tokens="both"))
    torch.nn.init.normal_(encoder.backbone.net.pos_embed)
    Model(encoder, {"name": "timm", "options": options}, Preprocessing((60, 24), "bicubic"), False).save(tmp_path / "m")
    assert export.export_onnx(tmp_path / "m", tmp_path / "m.onnx") < 1e-3


def test_positions_are_resampled_to_img_size_as_timm_does_it(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), path := tmp_path / "weights.safetensors")
    reference = timm.create_model("test_vit", True, pretrained_cfg_overlay={"file": path}, img_size=(64, 32))
    encoder = starting_encoder(TimmBackbone("test_vit", {"img_size": (64, 32)}), weights=path)
    assert encoder.backbone.net.pos_embed.equal(reference.pos_embed)
    with pytest.raises(UsageError, match="does not fit"):
        starting_encoder(TimmBackbone("test_vit", {"depth": 1}), weights=path)


def test_a_refusal_gives_advice_that_works():
    fixed, images = {"depth": 1, "dynamic_img_size": False, "dynamic_img_pad": False}, torch.randn(2, 3, 64, 32)
    with pytest.raises(UsageError, match=r"images of 64x32.*add img_size: \[64, 32\]"):
        Encoder(TimmBackbone("test_vit", fixed))(images)
    assert Encoder(TimmBackbone("test_vit", fixed | {"img_size": (64, 32)}))(images).pooled.shape == (2, 64)


def test_the_backbones_settings_beat_a_recipes_and_yield_to_the_users(registry, caplog):
    def load(*words, recipe="projects/pgm/regdb.yaml"):
        return load_experiment(recipe, ["data.root=x", *VIT, *words], registry)

    with caplog.at_level("INFO"):
        method = load().method
    assert sum("two_stems=False" in record.message for record in caplog.records) == 1
    assert (method.model.tokens, method.model.pooling, method.model.non_local) == ("both", "average", 0)
    assert (type(method.optimizer), method.optimizer.milestones) == (AdamW, (10, 20))

    own = load("model.pooling=gem", "method.optimizer.weight_decay=0.2", "labeler.optimizer=adam", "method.name=bmil")
    assert (own.method.model.pooling, own.method.optimizer.weight_decay) == ("gem", 0.2)
    assert (type(own.method.optimizer), type(own.labeler_procedure.optimizer)) == (AdamW, Adam)
    assert type(load("model.variant=test_resnet").method.optimizer) is Adam
    mmt = load("labeler.name=mmt", "source.name=toy", recipe="projects/otla/toy.yaml")
    assert (type(mmt.labeler.pretraining.optimizer), mmt.method.optimizer.lr) == (AdamW, 3.5e-4)


def test_a_run_from_before_the_backbones_settings_resumes_without_them(train):
    words = [*combination("truth", "otla"), "labeler.epochs=0", "train.epochs=0", *VIT, "model.arguments={depth: 1}"]
    path = train(*words, "model.backbone_defaults=false") / "config.yaml"
    config = yaml.safe_load(path.read_text()) | {"format": 2}
    del config["model"]["backbone_defaults"], config["method"]["optimizer"]["name"]
    path.write_text(yaml.safe_dump(config))
    train(*words, "train.epochs=1", resume=True)
    assert yaml.safe_load(path.read_text())["method"]["optimizer"]["name"] == "adam"
