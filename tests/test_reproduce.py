import importlib
import json
import statistics

import pytest
from PIL import Image

from reidkit import UsageError, runs
from reidkit.reports.tables import comparison_table
from reidkit.runs.figures import draw
from reidkit.runs.reproducing import plan_jobs, read_table
from reidkit.training.loop import Loop
from reidkit_spcl.labeler import SelfPacedContrast
from support import CLUSTERING, QUICK, REPOSITORY, combination, results, same_weights, write_regdb

TABLE = """
title: A test
config: projects/otla/regdb.yaml
modes: [thermal_to_visible]
trials: [1, 2]
rows:
  - name: whole_method | 100% $x$
    published: {thermal_to_visible: [32.14, null]}
    sweep: [modality, 1]
  - name: no modality loss
    overrides: [method.weights.modality=0]
    sweep: [modality, 0]
"""
SETTINGS = [*QUICK, *CLUSTERING, "model.backbone=tiny"]


@pytest.mark.parametrize(
    "path", sorted(REPOSITORY.glob("projects/*/tables/*.yaml")), ids=lambda path: f"{path.parts[-3]}/{path.name}"
)
def test_every_row_of_a_shipped_table_resolves_to_its_own_config(path, registry, tmp_path):
    table = read_table(path)
    table.seeds, table.trials = table.seeds[:1], table.trials[:1]
    roots = {name: name for name in ("sysu", "regdb", "market", "msmt17")}
    configs = {job.settings.dump() for job in plan_jobs(table, path, [], roots, tmp_path, registry)}
    # The two sweeps of the loss weights cross at the defaults.
    assert len(configs) == len(table.rows) - (path.name == "loss_weights.yaml")


@pytest.fixture
def reproduce(tmp_path, toy_root, registry):
    (tmp_path / "table.yaml").write_text(TABLE)
    where = {"roots": {"regdb": write_regdb(tmp_path / "RegDB", toy_root)}, "output": tmp_path / "out"}
    return lambda *extra, **options: runs.reproduce(
        tmp_path / "table.yaml", [*SETTINGS, *extra], **where, registry=registry, **options
    )


def test_rows_share_their_first_stage_and_finished_runs_are_not_repeated(reproduce, train, tmp_path, monkeypatch):
    start, started = SelfPacedContrast.start, []
    monkeypatch.setattr(SelfPacedContrast, "start", lambda self: started.append(1) or start(self))
    reproduce(rows=["whole_method | 100% $x$"], trials=[1])
    summary = reproduce()
    assert len(started) == 2
    data = [f"data.root={tmp_path / 'RegDB'}", "data.trial=2"]
    alone = train(*CLUSTERING, "method.weights.modality=0", config="projects/otla/regdb.yaml", data=data)
    assert same_weights(alone, tmp_path / "out" / "no-modality-loss" / "seed-0-trial-2")

    monkeypatch.setattr(Loop, "fit", lambda *args: pytest.fail("trained again"))
    assert reproduce() == summary
    with pytest.raises(UsageError, match=r"labeler\.eps was 0\.5"):
        reproduce("labeler.eps=0.4")


def test_the_table_shows_mean_spread_and_published_figures_in_each_format(reproduce, tmp_path):
    summary = reproduce()
    values = [100 * results(run)["results"][1]["rank1"] for run in (tmp_path / "out").glob("whole*/*")]
    cell = f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f} (32.14)"
    assert cell in comparison_table(summary)
    assert r"| whole\_method \| 100% $x$ " in comparison_table(summary, "markdown")
    latex = comparison_table(summary, "latex")
    assert r"100\% \$x\$" in latex and cell.replace("±", r"$\pm$") in latex
    assert json.loads((tmp_path / "out" / "table.json").read_text())["rows"][1]["name"] == "no modality loss"
    assert [path.stem for path in draw([tmp_path / "out"])] == ["quality_and_accuracy", "sweeps"]


def test_a_mistake_in_the_last_row_stops_the_first_from_training(reproduce, tmp_path):
    (tmp_path / "table.yaml").write_text(TABLE.replace("weights.modality", "weights.modalty"))
    with pytest.raises(UsageError, match=r"Row 'no modality loss'.*Did you mean"):
        reproduce()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("method", "more"), [("otla", ["modality_logit", "class_sizes"]), ("asm", [])])
def test_a_run_gives_the_figures_that_it_has_data_for(train, registry, method, more):
    written = draw([train(*combination("dbscan", method))], registry=registry)
    assert [path.stem for path in written] == ["labels", *more, "tsne", "clusters"]
    assert all(len(Image.open(path).getcolors(2**24)) > 20 for path in written)


def test_a_finished_run_is_not_reported_for_a_plugin_that_has_changed(reproduce, registry, tmp_path, monkeypatch):
    (package := tmp_path / "best_match").mkdir()
    (package / "rule.py").write_text("def choose(scores):\n    return scores.argmax(1)\n")
    (package / "__init__.py").write_text("from best_match.rule import choose\ndef make():\n    return choose\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry.add("assigner", "best", importlib.import_module("best_match").make)
    words = ["labeler.epochs=0", "train.epochs=1", "assigner.name=best"]
    one = {"rows": ["no modality loss"], "trials": [1]}
    assert reproduce(*words, **one) == reproduce(*words, **one)
    (package / "rule.py").write_text("def choose(scores):\n    return scores.argmin(1)\n")
    with pytest.raises(UsageError, match="The code of the assigner 'best' has changed"):
        reproduce(*words, **one)


def test_a_grid_is_one_row_for_each_combination(tmp_path):
    head, path = "title: T\nconfig: c.yaml\nmodes: [all]\nrows:\n  - ", tmp_path / "table.yaml"
    path.write_text(
        head + "{name: A, overrides: [x=1], grid: {data.size: [[64, 32]], labeler.name: [a, b], m.lr: [1e-4, 2]}}"
    )
    rows = read_table(path).rows
    assert [row.name for row in rows] == [f"A, size [64,32], labeler {a}, lr {b}" for a in "ab" for b in ("1e-4", 2)]
    assert rows[2].overrides == ["x=1", "data.size=[64,32]", "labeler.name=b", "m.lr=1e-4"]
    assert rows[2].sweep == ("A, size [64,32], labeler b, lr", 1e-4)
    for row in ("{grid: {m.lr: []}}", "{grid: {m.lr: [1]}, published: {all: [1, 2]}}", "{grid: {m.lr: [1, 1]}}", "{}"):
        path.write_text(head + row)
        with pytest.raises(UsageError, match="not a valid table"):
            read_table(path)
