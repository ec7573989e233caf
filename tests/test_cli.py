import ast
import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

import reidkit
from reidkit.cli import main
from support import QUICK, REPOSITORY, results

TRAIN = [
    "train",
    "--config",
    "projects/otla/toy.yaml",
    *QUICK,
    "data.scale=tiny",
    "labeler.name=truth",
    "train.epochs=1",
]


def python(code, **options):
    return subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, **options).stdout


def test_train_resume_evaluate_and_load(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*TRAIN, "seed", "1", "--resume", "seed=2"]) == 0
    run, printed = tmp_path / "runs" / "otla-toy", capsys.readouterr().out
    stored = results(run)
    assert stored["seed"] == 2
    for model, key in (("untrained", "untrained"), ("semi-supervised", "results")):
        row = [model, "all", "10", f"{100 * stored[key][0]['rank1']:.1f}"]
        assert row in [line.split()[:4] for line in printed.splitlines()]

    for naming in (["--output", str(run)], ["--config", str(run / "config.yaml")]):
        assert main(["train", "--resume", *naming]) == 0
        assert "restored after 1 epochs" in capsys.readouterr().err
    assert main(["evaluate", str(run), "--json", "device=cpu", "precision=fp32"]) == 0
    assert json.loads(capsys.readouterr().out)["results"] == stored["results"]

    assert main(["data", "toy", "people", "--scale", "tiny"]) == 0
    assert reidkit.load(run).embed(sorted(tmp_path.glob("people/cam3/0001/*")), modality="infrared").shape == (2, 512)
    assert main([*TRAIN, "train.epochs=0"]) == 0
    assert results(tmp_path / "runs" / "otla-toy-2")["seed"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "--config"),
        (["train", "--config", "projects/otla/sysu.yaml"], "data.root is required"),
        (["train", "--config", "projects/otla/sysu.yaml", "data.root=nowhere"], "nowhere is not a folder"),
        (["train", "--config", "projects/otla/regdb.yml"], "Did you mean 'projects/otla/regdb.yaml'"),
        ([*TRAIN, "labeler.epoch=1"], "Did you mean 'labeler.epochs'"),
        (["evaluate", "nowhere"], "not a run folder"),
        (["figures", "nowhere"], "not a run folder"),
        (["reproduce", "projects/asm/tables/ablation.yaml"], "--root NAME=DIR"),
        (["reproduce", "projects/asm/tables/ablation_toy.yaml", "--row", "M1"], "has no row 'M1'"),
        (["reproduce", "projects/asm/sysu.yaml"], "not a valid table"),
    ],
)
def test_a_mistake_goes_to_stderr_with_status_2_and_leaves_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.out == ""
    assert list(tmp_path.iterdir()) == []


def test_plugins_lists_components_with_their_options(capsys):
    assert main(["plugins"]) == 0
    printed = capsys.readouterr().out
    for text in ("spcl (reidkit", "- eps_gap: 0.02", "- sharpness: 25.0", "- root (required)", "- last_stride: 1"):
        assert text in printed


def test_the_command_line_starts_without_torch():
    assert python("import sys, reidkit.cli; print('torch' in sys.modules)") == "False\n"


def test_importing_changes_no_global_state():
    code = """
import logging, random, numpy, torch
def state():
    return (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
            list(logging.root.handlers), torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision())
before = state()
import reidkit.runs, reidkit.registry
reidkit.registry.Registry.discover()
print(state() == before)"""
    assert python(code) == "True\n"


def test_the_wheel_holds_the_plugins_and_recipes_and_no_stray_package(tmp_path):
    source = shutil.copytree(
        REPOSITORY, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    shutil.copytree(REPOSITORY / "reidkit", source / "reidkit", dirs_exist_ok=True)
    build = ["wheel", "-q", "--no-deps", "--no-build-isolation", "--no-index", "-w", str(tmp_path), str(source)]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    plugins = {path.name for path in (REPOSITORY / "plugins").glob("reidkit_*")}
    assert {path.name for path in (tmp_path / "site").iterdir() if not path.suffix} == {"reidkit", *plugins}

    code = "import reidkit.config as c\nfor layer in c.read_layers('projects/otla/sysu.yaml'): print(layer.source)"
    assert all(
        list((tmp_path / "site/reidkit").glob(each))
        for each in ("py.typed", "reports/*/*.html", "reports/*/*.js", "scaffold/*/*.jinja")
    )
    sources = python(code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}).splitlines()
    assert len(sources) == 3 and all(each.startswith(str(tmp_path / "site" / "reidkit")) for each in sources)


def test_every_import_is_a_declared_dependency():
    sources = [path for folder in ("reidkit", "plugins") for path in (REPOSITORY / folder).rglob("*.py")]
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {name.partition(".")[0] for name in names if not name.startswith("reidkit")} - sys.stdlib_module_names
    project, providers = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"], packages_distributions()
    extras = [each for extra in ("onnx", "video") for each in project["optional-dependencies"][extra]]
    declared = {each.partition(">")[0].replace("_", "-") for each in [*project["dependencies"], *extras]}
    assert len(outside) > 15 and {providers[name][0].lower().replace("_", "-") for name in outside} <= declared
