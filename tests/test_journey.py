"""The guide's journey with the real recipe, from a package that is installed outside the checkout.

This is part of `make test-recipes`.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from reidkit.search import Index
from support import REPOSITORY, results, write_manifest
from test_docs import commands, text_of, write_recordings

RUNNER = """
import json, sys
import reidkit, reidkit_swift
from reidkit.cli import main

assert all(each.__file__.startswith(sys.argv[1]) for each in (reidkit, reidkit_swift))
for words in json.loads(sys.argv[2]):
    assert main(words) == 0, words
"""
STEPS = ["crop", "crop", "train", "index", "calibrate", "search", "remove", "export"]
SHORT = ["data.size=[64,32]", "train.epochs=1", "train.steps=2"]


def test_two_videos_become_a_search_and_an_export(crops, tmp_path, monkeypatch):
    source, installed = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "tests", "runs", "build", "*.egg-info"))
    shutil.copytree(REPOSITORY / "reidkit", source / "reidkit", dirs_exist_ok=True)
    install = ["install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", installed, source]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    shutil.rmtree(source)

    monkeypatch.chdir(tmp_path)
    write_recordings(crops)
    write_manifest(crops, crops / "known.csv")
    guide = iter(commands(text_of("own-data.md")))
    steps = [next(words for words in guide if words[0] == step) + SHORT * (step == "train") for step in STEPS]
    environment = os.environ | {"PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-c", RUNNER, installed, json.dumps(steps)], env=environment, check=True)

    cropped = len(Path("site/manifest.csv").read_text(encoding="utf-8-sig").splitlines()) - 1
    assert results(Path("runs/mine"))["labels"]["visible/clusters"] >= 2
    assert 0 < len(Index("people")) < cropped
    assert "data:image/jpeg" in Path("matches.html").read_text(encoding="utf-8") and Path("mine.onnx").exists()
