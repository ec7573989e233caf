"""What a user has edited, chosen or locked away stays so."""

import os
import stat

import pytest
import torch

from reidkit.runs.reporting import report
from reidkit.search import Index
from reidkit.utils.files import replacing, write_tensors, write_text

UNTRAINED = ["labeler.name=truth", "train.epochs=0"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_resuming_a_finished_run_keeps_edited_labels_and_a_report_without_pictures(train, registry):
    run = train(*UNTRAINED, "train.report=true")
    assert b"data:image/jpeg" in (run / "report.html").read_bytes()
    report(run, pictures=False, registry=registry)
    edited = (run / "labels.csv").read_bytes().replace(b",0,", b",1,", 1)
    (run / "labels.csv").write_bytes(edited)
    for wanted in ("false", "true"):
        train(*UNTRAINED, f"train.report={wanted}", resume=True)
        assert (run / "labels.csv").read_bytes() == edited
        assert b"data:image/jpeg" not in (run / "report.html").read_bytes()

    # Further training has new labels to write, and sets aside only those that were edited.
    for epochs in (1, 2):
        train(*UNTRAINED, f"train.epochs={epochs}", resume=True)
        assert [path.read_bytes() for path in run.glob("labels-kept-*.csv")] == [edited]
    assert (run / "labels.csv").read_bytes() != edited


@posix
def test_a_runs_files_and_an_index_folder_keep_their_permissions(train, tmp_path, registry):
    files = [path for path in train(*UNTRAINED).rglob("[!.]*") if path.is_file()]
    for path in files:
        path.chmod(0o600)
    run = train(*UNTRAINED, "train.epochs=1", resume=True)
    assert set(map(mode, files)) == {0o600} and run / "results.json" in files
    (tmp_path / "index").mkdir(mode=0o700)
    Index(tmp_path / "index", run, registry=registry)
    assert mode(tmp_path / "index") == 0o700


@posix
def test_scratch_files_are_private_and_new_files_follow_the_umask(tmp_path):
    with replacing(tmp_path / "a") as scratch:
        scratch.touch()
        assert mode(scratch.parent) & 0o077 == 0
    write_text(tmp_path / "b", "")
    write_tensors(tmp_path / "c", {"x": torch.ones(1)}, {})
    (tmp_path / "plain").touch()
    assert {mode(tmp_path / name) for name in "abc"} == {mode(tmp_path / "plain")}
