import ast
import importlib
import inspect
import re
import shlex
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from reidkit.cli.parser import parse
from reidkit.config import read_layers, read_overrides, recipes, sections
from reidkit.config.schema import options_of
from reidkit.data.folder import Folder
from support import OWN, QUICK, REPOSITORY, assert_near, write_manifest
from test_swift import TINY
from videos import write_video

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


def write_recordings(crops):
    """The guide's two videos, in which the people pass one by one. A track's number is its person's."""
    shown = {}
    for name, modality in (("gate", "visible"), ("yard", "infrared")):
        paths = sorted(crops.glob(f"{modality}/*/*"), key=lambda path: path.name)
        pictures = [np.asarray(Image.open(path).convert("RGB").resize((32, 64))) for path in paths]
        write_video(Path(f"{name}.mp4"), pictures, times=range(len(paths)))
        shown[name] = list(enumerate((int(path.name[:4]) for path in paths), start=1))
    Path("gate.txt").write_text("".join(f"{frame},{who},1,1,32,64,1,-1,-1,-1\n" for frame, who in shown["gate"]))
    Path("labels").mkdir()
    for frame, who in shown["yard"]:
        Path(f"labels/yard_{frame}.txt").write_text(f"0 0.5 0.5 1 1 {who}\n")


def write_answers():
    """What someone who is always right would say of pairs across the two cameras."""
    gate, yard = (
        [path.relative_to("site") for path in sorted(Path("site", name).glob("*/*.jpg"))] for name in ("gate", "yard")
    )
    lines = ["first,second,answer,sample"]
    for one, other in product(yard, gate[::7]):
        same = one.stem.split("_")[1] == other.stem.split("_")[1]
        lines.append(f"{one.as_posix()},{other.as_posix()},{'same' if same else 'different'},random")
    Path("answers.csv").write_text("\n".join(lines))


def test_the_guides_run_from_crops_to_an_exported_model(cli, crops, monkeypatch):
    def miniature(name, *count):
        swift = [*TINY, "model.projection=24", "train.epochs=1", "train.steps=2"]
        overrides = {"folder": swift, "bmil": [*QUICK, *OWN]}.get(Path(name).stem)
        return [*read_layers(name, *count), *([read_overrides(overrides)] if overrides else [])]

    monkeypatch.setattr(recipes, "read_layers", miniature)
    pytest.importorskip("av")
    write_recordings(crops)
    write_manifest(crops, crops / "known.csv")
    firsts = [commands(text_of(page))[0] for page in ("review.md", "export.md")]
    for words in commands(text_of("own-data.md")):
        cli(*words)
        if words == ["review", "runs/mine"]:
            write_answers()
    frame, boxes = np.asarray(Image.open(next(crops.glob("visible/*/*")))), np.array([[0, 0, 9, 20], [2, 2, 16, 30]])
    exec(blocks(text_of("own-data.md"), "python")[0], tracker := {"tracked": [(frame, boxes, [4, 7])] * 2})
    assert_near(tracker["people"][7], tracker["vectors"][1])
    for words in commands(text_of("search.md")) + firsts:
        cli(*words)
    assert {"gallery", "found.html", "vectors.npz", "model.onnx", "shared.html"} <= {
        path.name for path in Path().iterdir()
    }
    searched, exported = (execute(blocks(text_of(page), "python")[0]) for page in ("search.md", "export.md"))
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
