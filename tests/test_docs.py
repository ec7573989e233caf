import ast
import importlib
import inspect
import re
import shlex
from pathlib import Path

import pytest

from reidkit.cli.parser import parse
from reidkit.config import read_layers, read_overrides, recipes, sections
from reidkit.config.schema import options_of
from reidkit.data.folder import Folder
from reidkit.models import resnet18
from support import OWN, QUICK, REPOSITORY, assert_near, load_imagenet

PAGES = sorted(page for pattern in ("*.md", "docs/*.md", "projects/*/*.md") for page in REPOSITORY.glob(pattern))


def text_of(name):
    return (REPOSITORY / "docs" / name).read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(text):
    lines = (line.strip() for block in blocks(text, "sh") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("reidkit ") and " [" not in line]


def execute(code):
    exec(code, names := {})
    return names


def test_the_guides_run_from_crops_to_an_exported_model(cli, crops, monkeypatch):
    miniature = read_overrides([*QUICK, *OWN])
    monkeypatch.setattr(
        recipes,
        "read_layers",
        lambda name, *count: [*read_layers(name, *count), *[miniature] * ("custom" in str(name))],
    )
    for words in commands(text_of("own-data.md")) + commands(text_of("search.md")):
        cli(*words)
    assert {"gallery", "found.html", "vectors.npz", "model.onnx", "shared.html"} <= {
        path.name for path in Path().iterdir()
    }
    searched, exported = map(execute, blocks(text_of("search.md"), "python"))
    assert (
        len(searched["answers"]) == 40
        and searched["matches"][0][0]["path"] == searched["answers"][0]["matches"][0]["path"]
    )
    assert_near(exported["embeddings"], searched["vectors"], 0.02)
    assert execute(blocks(text_of("library.md"), "python")[0])["vectors"].shape == (40, 24)


def test_the_example_manifest_reads(tmp_path):
    (text,) = blocks(text_of("own-data.md"), "csv")
    (tmp_path / "manifest.csv").write_text(text)
    for row in text.splitlines()[1:]:
        (image := tmp_path / row.split(",")[0]).parent.mkdir(parents=True, exist_ok=True)
        image.touch()
    assert list(Folder(tmp_path).read().counts().values()) == [1, 1, 1, 1]


def test_the_clustering_example_runs():
    names = execute(blocks(text_of("library.md"), "python")[1])
    assert min(names["quality"].r_plq, names["scores"].mAP, names["reranked"].mAP) > 0.9


def test_the_plain_pytorch_example_learns():
    load_imagenet(resnet18())
    names = execute(blocks(text_of("library.md"), "python")[2])
    assert names["after"] > 1.5 * names["before"]


def test_the_reference_names_real_functions_and_arguments():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", text_of("api.md"), re.MULTILINE)
    assert len(rows) > 30
    for module, cell in rows:
        for name, arguments in re.findall(r"`(\w+)\(?([^`)]*)", cell):
            parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters
            assert set(re.findall(r"\w+", arguments)) <= parameters.keys(), name


def quoted_words():
    """The words that the manual sets as code in its text. An example alone explains nothing."""
    pages = (re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8")) for page in REPOSITORY.glob("docs/*.md"))
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", " ".join(pages)))))


def test_every_core_name_that_a_plugin_imports_is_documented():
    imported = {
        alias.name
        for path in REPOSITORY.glob("plugins/**/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "reidkit"
        for alias in node.names
    }
    assert len(imported) > 50
    assert sorted(imported - quoted_words()) == []


def test_the_layout_names_every_module_and_folder_of_the_core():
    paths = [*REPOSITORY.glob("reidkit/[!_]*.py"), *(path.parent for path in REPOSITORY.glob("reidkit/*/__init__.py"))]
    assert {path.name for path in paths} <= set(re.findall(r"`([\w.]+)/?`", text_of("architecture.md")))


def test_every_key_of_a_run_is_documented():
    owners = {"": "RunKeys", "data.": "DataKeys", "model.": "ArchitectureKeys", "train.": "TrainKeys"}
    keys = {prefix + key for prefix, owner in owners.items() for key in options_of(getattr(sections, owner))}
    assert {key for key in keys if f"`{key}`" not in text_of("configuration.md")} == {"format"}


def test_every_documented_command_parses():
    found = [words for page in PAGES for words in commands(page.read_text(encoding="utf-8"))]
    assert len(found) > 30 and all(parse(words).command for words in found)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
