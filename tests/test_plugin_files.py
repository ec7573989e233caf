import pytest

import reidkit
from reidkit import UsageError
from reidkit.cli import main
from reidkit.registry import Registry
from support import QUICK, combination, results

MINE = """from __future__ import annotations
from dataclasses import dataclass
import reidkit
from support import TinyBackbone

class Mine(TinyBackbone):
    pass

@dataclass
class Pairs:
    size: int = 8

    def __call__(self, features, cameras, modality):
        raise NotImplementedError

@reidkit.hookimpl
def reidkit_register(registry):
    registry.add("backbone", "mine", Mine)
    registry.add("labeler", "pairs", Pairs)
"""


@pytest.fixture
def mine(tmp_path):
    (path := tmp_path / "random.py").write_text(MINE)
    return path


def test_a_file_serves_only_the_command_that_names_it(mine, capsys):
    assert main(["plugins", "labeler", "--plugin", str(mine), "--plugin", str(mine)]) == 0
    assert capsys.readouterr().out.count("random.py") == 1
    with pytest.raises(UsageError, match="--plugin FILE"):
        Registry.discover().get("labeler", "pairs")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x = 1\nimport no_such_library", "at line 2: ModuleNotFoundError"),
        ("def f(:", "SyntaxError.*line 1"),
        ("x = 1", "no function reidkit_register"),
        (MINE.replace('"labeler"', '"labeller"'), "at line 19.*Did you mean 'labeler'"),
        (None, "is not one"),
    ],
)
def test_a_broken_file_is_named_with_its_fault(tmp_path, source, cause):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UsageError, match=f"mine.py.*{cause}"):
        reidkit.load(tmp_path, plugins=[tmp_path / "mine.py"])


def test_a_table_runs_from_a_file_and_notices_when_it_changes(mine, tmp_path, toy_root, capsys):
    table, run = tmp_path / "table.yaml", tmp_path / "out" / "one" / "seed-0"
    table.write_text("{title: T, config: projects/adca/sysu.yaml, modes: [all], rows: [{name: one}]}")
    command = ["reproduce", str(table), "--output", str(tmp_path / "out"), "--plugin", str(mine), *QUICK]
    command += [f"data.root={toy_root}", "model.backbone=mine", *combination("truth", "adca")]
    assert main(command) == 0
    assert results(run)["plugins"]["backbone"] == "random.py"
    assert reidkit.load(run, plugins=[mine]).backbone["name"] == "mine"

    assert main(["train", "--resume", "--output", str(run)]) == 2
    assert "--plugin FILE.py" in capsys.readouterr().err
    mine.write_text(MINE.replace("= 8", "= 9"))
    assert main(command) == 2
    assert "backbone 'mine'" in capsys.readouterr().err
