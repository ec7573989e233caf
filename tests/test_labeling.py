import csv

import pytest
import torch

from reidkit import UsageError
from reidkit.assigners import TrueAssigner
from reidkit.data import Dataset, Record
from reidkit.labeling import FileLabeler
from reidkit.labeling.label_files import read_labels, write_labels
from reidkit.labels import commonest, renumber

CLEAN = "path,label\na/1.jpg,7\na/2.jpg,7\nb/1.jpg,-1\nb/2.jpg,3\n"


def dataset(root, *records):
    return Dataset(root, records, [Record("q.jpg", 0, 2, "infrared")], [Record("g.jpg", 0, 1, "visible")])


def test_renumbering_goes_by_first_appearance_and_drops_singletons_and_negatives():
    assert renumber(torch.tensor([9, -1, 4, 9, -1, 7, 4, -2, -2, 0, 0])).tolist() == [
        0,
        -1,
        1,
        0,
        -1,
        -1,
        1,
        -1,
        -1,
        2,
        2,
    ]


def test_commonest_matches_a_count():
    values, groups = torch.randint(-1, 4, (60,)), torch.randint(-1, 9, (60,))
    members = [values[(groups == group) & (values >= 0)] for group in range(10)]
    assert commonest(values, groups, 10).tolist() == [
        int(each.bincount().argmax()) if len(each) else -1 for each in members
    ]


def test_true_links_go_to_the_class_that_holds_most_of_the_person(tmp_path):
    people = {"visible": [0, 0, 0, 1, 1], "infrared": [1, 0, 2]}
    records = [Record(f"{m}{n}", person, 1, m) for m, each in people.items() for n, person in enumerate(each)]
    assert TrueAssigner().read(dataset(tmp_path, *records), torch.tensor([0, 1, 1, 0, -1])).tolist() == [0, 1, -1]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("2.jpg;7", "2.jpg;7,0"),
        CLEAN.replace(",", "\t").replace("-1", ""),
        CLEAN.replace(",", " , ").replace("path", "Path").replace("label", "LABEL"),
        "Labels, checked; March\n\n" + CLEAN.replace("\n", "\n,\n"),
        CLEAN.replace("/", "\\").replace("2.jpg,7", "2.jpg,7.00").replace("a\\1", ".\\a\\1"),
        'note,label,path,\n"x, y",7,a/1.jpg,\n,7,a/2.jpg\n,,b/1.jpg\n,3,b/2.jpg',
    ],
)
def test_a_label_file_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv") == {"a/1.jpg": 7, "a/2.jpg": 7, "b/1.jpg": -1, "b/2.jpg": 3}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("label", "cluster").encode(), "no header row"),
        ((CLEAN + "a/1.jpg,3").encode(), "line 6: a/1.jpg is listed again"),
        ((CLEAN + "c,d.jpg,3").encode(), "line 6: the row has more cells"),
        (CLEAN.replace("-1", "#N/A").encode(), "line 4: the label '#N/A' is not a plain whole number"),
        (CLEAN.replace("-1", "1.000").encode(), "line 4: the label '1.000'"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (b"path,label,format\na/1.jpg,1,99", "has format 99"),
        ((CLEAN + "test/1.jpg,3").encode(), "1 images are not training images, such as test/1.jpg"),
        (CLEAN.replace("a/2.jpg,7\n", "").encode(), "1 images of the training set have no row, such as a/2.jpg"),
    ],
)
def test_a_label_file_that_is_unclear_or_for_another_split_is_refused(tmp_path, content, message):
    (tmp_path / "labels.csv").write_bytes(content)
    records = [Record(path, 0, 1, "visible") for path in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg")]
    with pytest.raises(UsageError, match=message):
        FileLabeler(tmp_path / "labels.csv").read(dataset(tmp_path, *records), "visible")


def test_written_paths_come_back_and_are_no_formulas(tmp_path):
    names = ["=1+1.jpg", "-a.jpg", "@b.jpg", 'c, "d";.jpg', "人/e.jpg"]
    data = dataset(tmp_path, *(Record(name, 0, 1, "visible") for name in names))
    write_labels(tmp_path / "labels.csv", data, {"visible": torch.tensor([0, 0, 1, 1, -1])})
    assert FileLabeler(tmp_path / "labels.csv").read(data, "visible").tolist() == [0, 0, 1, 1, -1]
    rows = csv.reader((tmp_path / "labels.csv").read_text(encoding="utf-8-sig").splitlines())
    assert not any(row[0].startswith(("=", "+", "-", "@")) for row in rows)
