"""Seeded mutations of every kind of file that reidkit reads. Each must be read, or refused with its cause.

REIDKIT_FUZZ multiplies the number of mutations.
"""

import io
import os
import random
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pytest
from PIL import Image

from reidkit import UsageError
from reidkit.config import load_experiment, read_layers, read_overrides
from reidkit.config.values import coerce
from reidkit.data.folder import Folder
from reidkit.data.formats import read_image
from reidkit.data.layout import read_id_list, read_path_list
from reidkit.inference import Model
from reidkit.labeling.label_files import read_labels
from reidkit.runs.folder import RunFolder
from reidkit.runs.reproducing import read_table
from reidkit.search import Index
from reidkit.utils.device import Runtime
from support import REPOSITORY, blobs, write_manifest

EFFORT = int(os.environ.get("REIDKIT_FUZZ", 1))
PIECES = [
    *"\0\n\r\t \"',;:-#&*!|>?[]{}\\/.=~%\ufeff\u00b2\u0663\u2212\u2028",
    *("null", "-1", "0", "1e999", ".nan", "true", "[]", "{}", "[[1]]", "{a: b}", "9" * 5000, "x" * 5000, "../" * 9),
    *(
        "*a",
        "&a ",
        "!!python/object/apply:os.getcwd []",
        "_BASE_: ",
        "_BY_SIZE_: ",
        "~nobody",
        '"\\ud800"',
        '"\\0"',
        "a." * 999,
    ),
]


def mutations(original, count):
    rng = random.Random(len(original))
    words = [match.span() for match in re.finditer(rb"[\w.-]+", original)]
    for _ in range(count * EFFORT):
        data = original
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, piece = rng.randrange(len(data) + 1), rng.choice(PIECES).encode()
            start, stop = rng.choice(words) if rng.random() < 0.5 else (at, at + rng.choice([0, 1, 9, len(data)]))
            data = (
                data[:start]
                + rng.choice([piece, piece, piece, b"", data[at : at + 20], rng.randbytes(1)])
                + data[stop:]
            )
        yield data


def survive(path, read, count=300, mutate=mutations):
    outcomes = set()
    for data in mutate(path.read_bytes(), count):
        path.write_bytes(data)
        try:
            read(path)
            outcomes.add("read")
        except (UsageError, OSError):
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def in_place(original, count, within=None):
    """For binary files, whose offsets must mostly survive."""
    rng = random.Random(len(original))
    for _ in range(count * EFFORT):
        data = bytearray(original)
        for _ in range(rng.choice([1, 2, 8])):
            data[rng.randrange(within or len(data))] = rng.choice([0, 255, rng.randrange(256), *b'0129"[{,'])
        yield bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def test_configs(tmp_path, registry):
    text = "_BASE_: projects/otla/toy.yaml\nseed: 1\ndata: {root: here, size: [32, 16]}\nmodel.weights: none\n"
    text += "labeler:\n  eps: 0.5\n  view: [flip, {name: pad_crop, padding: 2}, normalize]\n"
    text += "method:\n  optimizer: {milestones: [1]}\n"
    (tmp_path / "a.yaml").write_text(text)
    survive(tmp_path / "a.yaml", lambda path: load_experiment(path, [], registry))


def test_overrides(tmp_path, registry):
    (tmp_path / "a").write_text(
        "data.root=here data.size=32,16 model.weights=none device=cpu labeler.view=[flip,normalize] seed 2"
    )
    survive(
        tmp_path / "a",
        lambda path: load_experiment("projects/asm/toy.yaml", os.fsdecode(path.read_bytes()).split(" "), registry),
    )


def test_tables(tmp_path):
    (tmp_path / "a.yaml").write_bytes((REPOSITORY / "projects/asm/tables/alpha.yaml").read_bytes())
    survive(tmp_path / "a.yaml", read_table)


def test_manifests_labels_and_lists(crops):
    header, *rows = write_manifest(crops).read_text().split()
    (crops / "manifest.csv").write_text("\n".join([header, *rows[::17]]))
    survive(crops / "manifest.csv", lambda path: Folder(manifest=path).read())
    (crops / "a").write_text("path,modality,label,format\na/b.jpg,visible,3,1\nc.jpg,infrared,-1,1\n")
    survive(crops / "a", read_labels)
    (crops / "a").write_text("1,2,30,4")
    survive(crops / "a", read_id_list)
    (crops / "a").write_text("".join(f"{row.split(',')[0]} 7\n" for row in rows[:3]))
    survive(crops / "a", lambda path: read_path_list(path, crops))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "deep"), [("JPEG", 0), ("PNG", 0), ("PNG", 1), ("BMP", 0), ("WEBP", 0), ("TIFF", 0), ("TIFF", 1)]
)
def test_images(tmp_path, kind, deep):
    pixels = np.random.default_rng(0).integers(256, size=(8, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels[..., 0].astype(np.uint16) if deep else pixels).save(buffer := io.BytesIO(), kind)
    (tmp_path / "a").write_bytes(buffer.getvalue())
    survive(tmp_path / "a", read_image, 100, in_place)


def test_stored_files(own_run, registry, tmp_path):
    folder, index = RunFolder(own_run), Index(tmp_path / "index", own_run, registry=registry)
    index.add_vectors(blobs(5, 5, 24), list("abcde"), modality="visible")
    survive(index._store.catalogue, lambda _: Index(tmp_path / "index").search_vectors(blobs(1, 1, 24)), 200, in_place)
    survive(folder.results, lambda _: folder.read_results())
    survive(folder.metrics, lambda _: folder.read_metrics())
    runtime = Runtime.select("cpu")
    survive(folder.model, lambda path: Model.open(path, runtime, registry), 200, lambda *given: in_place(*given, 700))


LAUGHS = "\n".join(["a0: &a0 [x, x, x]", *(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30))])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LAUGHS, "expands to more"),
        (f"{LAUGHS}\n? *a29\n: 1", "plain text"),
        ("a: " + "[" * 100_000, "levels deep"),
        ("a: &a {b: *a}", "not valid YAML"),
        ("a." * 400 + "a: 1", "levels deep"),
        ("_BASE_: a.yaml", "circle"),
        ("_BY_SIZE_: {0: a.yaml}", "circle"),
        ("_BY_SIZE_: {5: b.yaml}", "from 0 up"),
    ],
    ids=range(8),
)
def test_a_file_that_would_never_end_is_refused(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_layers(tmp_path / "a.yaml")


def test_a_config_runs_nothing(tmp_path):
    code = f"!!python/object/apply:os.mkdir ['{tmp_path / 'made'}']"
    for name, text in (("a.yaml", f"seed: {code}"), ("a.py", f"import os; os.mkdir('{tmp_path / 'made'}')")):
        (tmp_path / name).write_text(text)
        with suppress(UsageError):
            read_layers(tmp_path / name)
    for text in (code, LAUGHS):
        assert coerce(Any, read_overrides([f"option={text}"]).value["option"]) == text
    assert not (tmp_path / "made").exists()
