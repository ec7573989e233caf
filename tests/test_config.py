import itertools
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from reidkit import UsageError
from reidkit.config import configure, read_layers, read_overrides
from reidkit.runs.folder import RunFolder
from support import REPOSITORY

SYSU = "projects/otla/sysu.yaml"
RECIPES = sorted(path.relative_to(REPOSITORY).as_posix() for path in REPOSITORY.glob("projects/*/*.yaml"))


@pytest.fixture
def load(registry, tmp_path, monkeypatch):
    """Configures from a folder where recipes can only be found in the package."""
    monkeypatch.chdir(tmp_path)

    def load(*overrides, file=SYSU):
        return configure([*read_layers(file), read_overrides(["data.root=images", *overrides])], registry)

    return load


def written(text, name="mine.yaml"):
    Path(name).write_bytes(text.encode())
    return name


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_resolves_and_its_saved_config_reloads_unchanged(load, recipe, tmp_path):
    config = load(*(["source.root=other"] if "mmt" in recipe else []), file=recipe).config
    RunFolder(tmp_path).write_config(config)
    assert load(file="config.yaml").config == config


def test_the_otla_recipes_have_the_papers_settings(load):
    sysu, regdb = load(), load(file="projects/otla/regdb.yaml")
    assert (sysu.config.labeler.epochs, sysu.config.labeler.steps, regdb.config.labeler.steps) == (50, 800, 50)
    assert (sysu.labeler.size, sysu.method.size, sysu.config.train.epochs) == ((256, 128), (288, 144), 81)
    assert (sysu.method.passes, regdb.method.passes, regdb.method.modality_classifier.reversal_rate) == (1, 2, 5)
    assert (sysu.config.assigner.name, sysu.config.evaluation.name, regdb.config.evaluation.name) == (
        "ot",
        "sysu",
        "regdb",
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("labeler.epz=0.5", "Unknown key 'labeler.epz' in the command line. Did you mean 'labeler.eps'"),
        ("labeller.name=spcl", "Did you mean 'labeler'"),
        ("method.optimizer.LR=1", "Did you mean 'method.optimizer.lr'"),
        ("labeler.name=SpCL", "no labeler named 'SpCL'. Did you mean 'spcl'"),
        ("model.backbone=resnet5", "Did you mean 'resnet50'"),
        ("model.weights=imagnet", "imagenet, none or a safetensors file"),
        ("model.pooling=gme", "'gem'"),
        ("precision=bf61", "Did you mean 'bf16'"),
        ("device=cuda:99", "no device 'cuda:99'"),
        ("labeler.eps=1.5", "labeler.eps='1.5'.*less than 1"),
        ("labeler.eps=null", "labeler.eps.*valid number"),
        ("labeler.eps=0.99", "labeler: eps .* must lie between 0 and 1"),
        ("labeler.k1=3", "k2 .* cannot exceed k1"),
        ("method.optimizer.lr=nan", "finite"),
        ("train.epochs=2.5", "integer"),
        ("train.epochs=true", "integer"),
        ("train.epochs=-1", "greater than or equal to 0"),
        ("data.size=[128]", "data.size.*too few items"),
        ("data.size=128,64,3", "data.size.*at most 2 items"),
        ("data.trial=2", "Unknown key 'data.trial'"),
        ("data.root=null", "data.root"),
        ("train=3", "train .* is a section"),
        ("train.epochs", "has no value"),
        ("evaluation.shots=10", "gallery=official"),
        ("labeler.name=file", "labeler.path is required"),
        ("method.visible_view=[flip]", "'normalize' exactly once"),
        ("method.visible_view=[flop,normalize]", r"visible_view\[0\].*Did you mean 'flip'"),
        ("format=99", "format"),
    ],
)
def test_a_mistake_is_named_with_the_nearest_valid_choice(load, override, message):
    with pytest.raises(UsageError, match=message):
        load(override)


def test_values_are_read_as_their_declared_type(load):
    experiment = load(
        *("method.optimizer.lr=1", "labeler.optimizer.lr=1e-4", "train.steps=1e3", "evaluation.rerank=true"),
        *("evaluation.modes=indoor", "method.optimizer.milestones=[]", "train.compile=false", "seed", "3", "seed=4"),
    )
    config = experiment.config
    assert (
        repr((experiment.method.optimizer.lr, experiment.labeler.optimizer.lr, config.train.steps))
        == "(1.0, 0.0001, 1000)"
    )
    assert (config.evaluation.rerank, config.train.compile, config.seed) == (True, False, 4)
    assert (experiment.evaluator.modes, experiment.method.optimizer.milestones) == (("indoor",), ())


@pytest.mark.parametrize("size", ["[128,64]", "[128, 64]", "(128,64)", "128,64"])
def test_a_size_may_be_spelled_in_several_ways(load, size):
    assert load("data.size", size).method.size == (128, 64)


@pytest.mark.parametrize("name", ["007", "1e3", "no", "[a] b: c #d", "人 é", "a=b"])
def test_a_folder_name_stays_text_through_a_saved_config(load, name, tmp_path):
    RunFolder(tmp_path).write_config(load(f"data.root={name}").config)
    assert read_layers("config.yaml")[0].value["data"]["root"] == str(tmp_path / name)


def test_a_change_of_name_drops_the_old_options_and_keeps_the_stages_length(load):
    file = written(f"_BASE_: {SYSU}\nlabeler: {{eps: 0.3, eps_gap: 0.05}}")
    for words in itertools.permutations(["labeler.name=dbscan", "labeler.k1=12", "labeler.epochs=3"]):
        labeler = load(*words, file=file).config.labeler
        assert (labeler.eps, labeler.k1, labeler.epochs, labeler.steps) == (0.6, 12, 3, 800)
        assert "eps_gap" not in labeler and labeler.sampler.instances == 16
    assert load("labeler.name=spcl", file=file).labeler.eps == 0.3


@pytest.mark.parametrize("method", ["otla", "asm", "none"])
def test_a_change_of_method_drops_the_first_stage_keys_that_only_the_old_one_had(load, method):
    config = load(f"method.name={method}", file="projects/bmil/regdb.yaml").config
    assert config.labeler.eps == 0.3 and "halves" not in config.labeler
    with pytest.raises(UsageError, match=r"Unknown key 'labeler\.halves'"):
        load(f"method.name={method}", "labeler.halves=true", file="projects/bmil/regdb.yaml")


def test_nested_components_switch_by_name_and_keep_their_papers_defaults(load):
    experiment = load("method.metric_loss=cross_entropy", "method.optimizer.lr=0.1", "labeler.sampler.instances=2")
    assert experiment.config.method.metric_loss == {"name": "cross_entropy", "smoothing": 0.0}
    assert (experiment.method.optimizer.backbone_factor, experiment.labeler.sampler.batch_size) == (0.1, 64)
    view = load("method.infrared_view=[{name: flip, p: 0.2}, normalize]").method.infrared_view
    assert (len(view), view[0].p) == (2, 0.2)


def test_shared_settings_reach_every_stage_unless_the_stage_is_set_as_late(load):
    file = written(f"_BASE_: {SYSU}\nlabeler: {{size: [64, 64], model: {{pooling: max}}}}")
    experiment = load("data.size=[96,48]", "model.pooling=gem", file=file)
    for stage in (experiment.labeler, experiment.method):
        assert (stage.size, stage.model.pooling) == ((96, 48), "gem")
    assert (experiment.labeler.model.bn_group_size, experiment.method.model.bn_group_size) == (16, 0)
    assert load("labeler.size=[64,32]", "data.size=[96,48]").labeler.size == (64, 32)
    file = written(f"_BASE_: {SYSU}\ndata.size: [96, 48]")
    assert load("labeler.name=dbscan", file=file).labeler_procedure.size == (96, 48)


def test_a_source_set_can_be_unset_and_its_options_are_never_ignored(load):
    file = written(f"_BASE_: {SYSU}\nsource: {{name: market, root: there}}")
    assert load(file=file).read_source and not load("source.name=null", file=file).read_source
    with pytest.raises(UsageError, match=r"source\.name is not set"):
        load("source.root=there", file=written(f"_BASE_: {SYSU}\nsource: {{name: null}}"))


def test_any_constructor_gives_keys(load, registry):
    @dataclass
    class Free:
        sizes: list[int] = field(default_factory=lambda: [1])
        limit: float = float("inf")
        label: str = "x"

        def __call__(self, features, samples): ...

    class Untyped:
        def __init__(self, ratio=0.5, cap=None, activation=torch.relu, **others):
            self.seen = ratio, cap, activation

        def __call__(self, features, samples): ...

    registry.add("labeler", "free", Free)
    registry.add("labeler", "untyped", Untyped)
    experiment = load("labeler.name=free", "labeler.label=2024")
    RunFolder(Path()).write_config(experiment.config)
    assert load(file="config.yaml").labeler == experiment.labeler == Free([1], float("inf"), "2024")
    assert load("labeler.name=untyped", "labeler.ratio=1", "labeler.cap=3").labeler.seen == (1.0, 3, torch.relu)


def test_a_file_saved_on_windows_reads_the_same(load):
    text = "_BASE_: projects\\otla\\sysu.yaml\r\n\r\n# Größe\r\nseed: 5\r\n"
    assert load(file=written("\ufeff" + text)).config == load("seed=5").config


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"_BASE_: {SYSU}\ntrain:\n  epoch: 3", r"Unknown key 'train.epoch' in .*mine\.yaml"),
        ("seed: 1\nseed: 2", "'seed' is repeated"),
        ("_BASE_: mine.yaml", "circle"),
        ("_BASE_: projects/otla/sysy.yaml", "Did you mean 'projects/otla/sysu.yaml'"),
        ("seed: [1", "not valid YAML"),
        ("- seed", "key: value"),
        (f"_BASE_: {SYSU}\nseed: !!python/object/apply:builtins.int [3]", "seed.*not valid"),
        (BOMB, "more than 20,000 values"),
        ("seed: 1", r"method\.name is not set.*otla"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(file=written(text))
