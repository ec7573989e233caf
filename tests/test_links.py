import csv

import pytest
import torch

from reidkit import UsageError
from reidkit.assigners import FileAssigner
from reidkit.data import Dataset, Record
from reidkit.data.toy import Toy
from reidkit.labeling.label_files import write_labels
from reidkit.utils.files import file_digest
from support import CLUSTERING, combination, results

ROWS = ["v0,90000000000", "v1,90000000000", "v2,4", "v3,4", "i0,4", "i1,90000000000", "i2,7"]


def links_of(root, header, cells):
    data = Dataset(root, [Record(row[:2], -1, 1, "visible" if row[0] == "v" else "infrared") for row in ROWS], [], [])
    (root / "labels.csv").write_text("\n".join([header, *map("".join, zip(ROWS, cells, strict=True))]))
    return FileAssigner(root / "labels.csv").read(data, torch.tensor([0, 0, 1, 1])).tolist()


def test_links_follow_their_labels_through_renumbering(tmp_path, caplog):
    assert links_of(tmp_path, "path,label,link", [*[""] * 4, ",90000000000", "", ",4"]) == [0, -1, 1]
    assert not caplog.text
    assert links_of(tmp_path, "path,label", [""] * 7) == [1, 0, -1]
    assert "no visible image has, such as 7" in caplog.text


def test_the_numbers_of_a_format_1_file_are_no_links(tmp_path):
    with pytest.raises(UsageError, match="links no infrared image"):
        links_of(tmp_path, "path,label,format", [",1"] * 7)


def test_a_missing_link_file_is_named_before_any_work(train, tmp_path):
    with pytest.raises(UsageError, match=r"needs assigner\.path"):
        train(*combination("dbscan", "otla", "file"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["otla", "pgm", "asm", "adca", "bmil"])
def test_a_file_with_outliers_and_unlinked_classes_starts_each_method(train, toy_root, tmp_path, method):
    data = Toy(root=toy_root, scale="tiny").read()
    visible, infrared = (data.identities(each).unique(return_inverse=True)[1] for each in ("visible", "infrared"))
    visible[::7], infrared[::9] = -1, -1
    links = infrared.where(infrared % 3 > 0, -1)
    labels = {"visible": visible, "infrared": (20 - infrared).where(infrared >= 0, -1)}
    write_labels(tmp_path / "start.csv", data, labels, links)

    linked = method in ("otla", "pgm", "asm")
    words = [word for word in combination("truth", method, "file" if linked else None) if word not in CLUSTERING]
    words = [word.replace("=truth", "=file") for word in words]
    run = train(*words, f"labeler.path={tmp_path / 'start.csv'}", "labeler.epochs=1", "train.epochs=2")
    assert results(run)["setting"] == ("given labels, given links" if linked else "given labels")
    assert results(run)["labels_file"] == file_digest(run / "labels.csv")
    if linked:
        rows = list(csv.DictReader((run / "labels.csv").read_text().splitlines()))
        before = {int(row["label"]): label for row, label in zip(rows, visible.tolist(), strict=False)}
        assert [before[int(row["link"])] for row in rows[len(visible) :]] == links.tolist()
