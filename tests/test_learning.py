"""Each method beats the same run at a learning rate near 0, in which only the batch-norm statistics settle.

This is part of `make test-recipes`.
"""

import re

import pytest

import reidkit
from support import REPOSITORY

SMALL = ["data.size=[48,24]", "model.last_stride=2", "model.layers=[2]", "model.non_local=0", "train.report=false"]
"""Two stages of the pretrained ResNet-18, on small images."""
BRIEF = ["train.epochs=2", "train.steps=12", "method.optimizer.warmup_epochs=0", "precision=fp32"]
UNTRAINED_LABELER = "labeler.epochs=0"
"""So that all the learning is the method's own."""
METHODS = {
    "otla": ("otla", UNTRAINED_LABELER, "train.epochs=3"),
    "adca": ("adca", UNTRAINED_LABELER),
    "pgm": ("pgm", UNTRAINED_LABELER),
    "asm": ("asm", UNTRAINED_LABELER),
    "bmil": ("bmil", UNTRAINED_LABELER, "train.steps=6"),
    "supervised": ("supervised",),
    "supervised-sgd": ("supervised", "method.optimizer.name=sgd", "method.optimizer.lr=0.1"),
    "joint": ("pgm", "method.name=joint"),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_learns(method, tmp_path):
    page = (REPOSITORY / "docs/plugins.md").read_text(encoding="utf-8")
    (example := tmp_path / "joint.py").write_text(re.search(r"# joint.py\n(.*?)```", page, re.DOTALL)[1])
    project, *own = METHODS[method]

    def score(name, *words):
        config, overrides = f"projects/{project}/toy.yaml", [*SMALL, *BRIEF, *own, *words]
        return reidkit.train(config, overrides, output=tmp_path / name, plugins=[example])["results"][0]["mAP"]

    trained, control = score("trained"), score("control", "method.optimizer.lr=1e-12")
    assert trained > control + 0.02


def test_spcl_improves_its_own_labels(tmp_path):
    def quality(name, *words):
        overrides = [*SMALL, "method.name=none", "labeler.epochs=3", "labeler.steps=15", "precision=fp32", *words]
        return reidkit.train("projects/otla/toy.yaml", overrides, output=tmp_path / name)["labels"]["visible/r_plq"]

    assert quality("trained") > quality("control", "labeler.optimizer.lr=1e-12") + 0.02


def test_the_plain_pytorch_example_learns():
    page = (REPOSITORY / "docs/library.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[2], names := {})
    assert names["after"] > 1.5 * names["before"]
