"""Each kind of stored file has its own version, and older files behave as they did."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass

import pytest
import torch
import yaml

from reidkit import UsageError, runs
from reidkit.config import configure, load_experiment, read_layers, read_overrides
from reidkit.data import ImageSet
from reidkit.inference import Model
from reidkit.runs.folder import RunFolder
from reidkit.runs.reproducing import plan_jobs, read_table
from reidkit.search import Index
from reidkit.utils import formats
from reidkit.utils.device import Runtime
from reidkit.utils.files import read_json
from support import QUICK, REPOSITORY, TinyBackbone, combination, results

UNTRAINED = ["labeler.name=truth", "labeler.epochs=0", "train.epochs=0"]


def test_steps_run_in_order_from_the_stored_version_and_a_newer_one_is_refused(tmp_path):
    kind = formats.Format("note", [lambda note: note["steps"].append(2), lambda note: note["steps"].append(3)])

    def read(number):
        (tmp_path / "note").write_text(json.dumps({"format": number, "steps": []}))
        return read_json(tmp_path / "note", kind)

    assert [read(number) for number in (1, 2, 3)] == [{"format": 3, "steps": steps} for steps in ([2, 3], [3], [])]
    with pytest.raises(UsageError, match=r"has format 4.*note files up to format 3\. Upgrade"):
        read(4)
    for number in (0, "one", None, 1.5):
        with pytest.raises(UsageError, match="damaged"):
            read(number)


def test_a_newer_config_is_refused_as_such(tmp_path, registry):
    (tmp_path / "config.yaml").write_text("format: 99\nkey_of_the_future: 1")
    with pytest.raises(UsageError, match="Upgrade reidkit"):
        load_experiment(tmp_path / "config.yaml", [], registry)


def test_an_index_takes_all_of_its_steps_or_none(tmp_path, monkeypatch, registry):
    shutil.unpack_archive(REPOSITORY / "tests/stored/index-format-1.zip", tmp_path)

    released = formats.INDEX.steps

    def add_column(database):
        database.execute("ALTER TABLE images ADD COLUMN note TEXT")

    def opened(*steps):
        monkeypatch.setattr(formats, "INDEX", formats.Format("index", [*released, *steps]))
        return len(Index(tmp_path / "index", registry=registry))

    with pytest.raises(UsageError, match="duplicate column"):
        opened(add_column, add_column)
    assert opened(add_column) == opened(add_column) == 4001
    with closing(sqlite3.connect(tmp_path / "index/index.sqlite")) as database:
        assert database.execute("SELECT DISTINCT format, note FROM about, images").fetchall() == [
            (len(released) + 2, None)
        ]
    with pytest.raises(UsageError, match="Upgrade reidkit"):
        opened()


@pytest.mark.parametrize("method", ["adca", "pgm", "asm", "bmil"])
def test_dual_methods_train_on_bicubic_images_and_test_on_lanczos(method, registry):
    procedure = load_experiment(f"projects/{method}/sysu.yaml", ["data.root=x"], registry).last_procedure
    assert (procedure.preprocessing.interpolation, procedure.test_preprocessing.interpolation) == ("bicubic", "lanczos")


def test_a_run_from_before_a_key_resumes_as_it_was_and_a_new_one_takes_the_default(train, registry, monkeypatch):
    load, loaded = ImageSet.load, set()

    def spy(root, records, preprocessing, device):
        loaded.add(("test" if int(records[0].path.split("/")[1]) > 8 else "train", preprocessing.interpolation))
        return load(root, records, preprocessing, device)

    def interpolation(run):
        return Model.open(run, Runtime.select("cpu", "fp32"), registry).preprocessing.interpolation

    monkeypatch.setattr(ImageSet, "load", spy)
    options = [*combination("truth", "adca"), *UNTRAINED]
    assert interpolation(train(*options, name="new")) == "lanczos"
    assert loaded == {("train", "bicubic"), ("test", "lanczos")}

    run = train(*options, "labeler.test_interpolation=null", "method.test_interpolation=null")
    config = yaml.safe_load((run / "config.yaml").read_text()) | {"format": 1}
    del config["labeler"]["test_interpolation"], config["method"]["test_interpolation"]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    assert load_experiment(run / "config.yaml", [], registry).method.test_preprocessing.interpolation == "bicubic"
    # Twice, since the first writes the config in the current format.
    for epochs in (1, 2):
        assert interpolation(train(*options, f"train.epochs={epochs}", resume=True)) == "bicubic"
    with pytest.raises(UsageError, match="test_interpolation was None and is now lanczos"):
        train(*options, "train.epochs=2", "method.test_interpolation=lanczos", resume=True)


def test_a_table_of_the_first_release_keeps_its_labeler_settings(tmp_path, regdb, registry):
    """There, `labeler.name=truth` dropped the recipe's views and milestones."""
    path, words = tmp_path / "table.yaml", [*QUICK, "model.backbone=tiny", *combination("truth", "pgm"), *UNTRAINED]
    path.write_text("{title: T, config: projects/pgm/regdb.yaml, modes: [thermal_to_visible], rows: [{name: a}]}")
    where = {"roots": {"regdb": regdb}, "output": tmp_path / "out", "registry": registry}
    (job,) = plan_jobs(read_table(path), path, words, where["roots"], where["output"], registry)
    then = configure([*read_layers(job.config), read_overrides(job.overrides)], registry, carry_over=False).config
    assert (then.labeler.optimizer.milestones, job.settings.labeler.optimizer.milestones) == ([20, 40], [10, 20])
    RunFolder(tmp_path).write_config(then)
    before = runs.train(tmp_path / "config.yaml", output=job.folder.path, registry=registry)
    with pytest.raises(UsageError, match="milestones was"):
        runs.reproduce(path, words, **where)

    job.folder.inputs.unlink()
    assert (
        runs.reproduce(path, words, **where)["rows"][0]["runs"][0]["scores"]["thermal_to_visible"] in before["results"]
    )
    with pytest.raises(UsageError, match="milestones was"):
        runs.reproduce(path, [*words, "labeler.optimizer.milestones=[5]"], **where)


@dataclass(frozen=True)
class Scaling:
    factors: tuple[float, ...] = (1.0,)


class ScaledBackbone(TinyBackbone):
    def __init__(self, scaling: Scaling = Scaling()):
        super().__init__()
        self.scaling = scaling

    def forward(self, stem_output):
        return super().forward(stem_output * self.scaling.factors[0])


def test_a_backbone_with_a_dataclass_option_loads(train, registry):
    registry.add("backbone", "scaled", ScaledBackbone)
    run = train(*UNTRAINED, "model.backbone=scaled", "model.scaling.factors=[2,3]")
    assert Model.open(run, Runtime.select("cpu", "fp32"), registry).encoder.backbone.scaling == Scaling((2.0, 3.0))
    again = runs.evaluate_run(run, ["precision=fp32", "device=cpu"], registry=registry)
    torch.testing.assert_close(again["results"][0]["mAP"], results(run)["results"][0]["mAP"])
