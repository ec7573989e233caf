import shutil

import pytest

from reidkit import UsageError, runs
from reidkit.data.datasets.llcm import LLCM
from reidkit.data.datasets.visible import MSMT17, DukeMTMC, Market1501
from support import SOURCE, combination, results


def touch(root, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def tags(records):
    return [(record.identity, record.camera) for record in records]


def test_market_drops_junk_and_keeps_distractors_and_doubled_suffixes(tmp_path):
    training = ["bounding_box_train/1488_c1s6_023021_00.jpg.jpg", "bounding_box_train/0002_c3s1_000451_03.jpg"]
    gallery = [
        f"bounding_box_test/{name}" for name in ("-1_c1s1_000401_03.jpg", "0000_c2s1_000151_01.jpg", "Thumbs.db")
    ]
    root = touch(tmp_path / "a_c9" / "Market-1501-v15.09.15", [*training, *gallery, "query/0005_c6s1_000001_00.jpg"])
    dataset = Market1501(tmp_path).read()
    assert [tags(each) for each in (dataset.train, dataset.query, dataset.gallery)] == [
        [(0, 3), (1, 1)],
        [(5, 6)],
        [(0, 2)],
    ]
    with pytest.raises(UsageError, match=r"query/holiday\.jpg is not of the form"):
        Market1501(touch(root, ["query/holiday.jpg"])).read()


def test_duke_is_read_with_a_warning(tmp_path, caplog):
    touch(
        tmp_path, [f"{folder}/0005_c2_f0046985.jpg" for folder in ("bounding_box_train", "query", "bounding_box_test")]
    )
    assert tags(DukeMTMC(tmp_path).read().query) == [(5, 2)]
    assert "withdrew" in caplog.text


@pytest.mark.parametrize(("version", "folder"), [(1, "{}"), (2, "mask_{}_v2")])
def test_msmt17_reads_either_version(tmp_path, version, folder):
    for label, (name, half) in enumerate(
        (("train", "train"), ("val", "train"), ("query", "test"), ("gallery", "test"))
    ):
        image = f"000{label}/000{label}_045_1{label}_0303morning_0006_2_ex.jpg"
        touch(tmp_path, {f"list_{name}.txt": f"{image} {label}\r\n", f"{folder.format(half)}/{image}": ""})
    dataset = MSMT17(tmp_path).read()
    assert (tags(dataset.train), tags(dataset.test)) == ([(0, 10), (1, 11)], [(2, 12), (3, 13)])
    assert dataset.details == {"version": version}
    assert len(MSMT17(tmp_path, with_val=False).read().train) == 1


def test_llcm_takes_cameras_from_names_and_never_reads_infrared_camera_3(tmp_path):
    images = {"vis": "vis/0003/0003_c07_s185734_f31_vis.jpg", "nir": "nir/0003/0003_c01_s185734_f3195_nir.jpg"}
    touch(
        tmp_path, [*images.values(), *(f"test_{word}/cam{camera}/0000/a.jpg" for word in images for camera in (2, 3))]
    )
    touch(tmp_path, {"idx/test_id.txt": "0"} | {f"idx/train_{word}.txt": f"{path} 4" for word, path in images.items()})
    dataset = LLCM(tmp_path).read()
    assert [tags(each) for each in (dataset.train, dataset.query, dataset.gallery)] == [
        [(0, 7), (0, 1)],
        [(0, 2)],
        [(0, 2), (0, 3)],
    ]


@pytest.fixture
def market(toy_root, tmp_path):
    for path in toy_root.glob("cam[1245]/*/*.jpg"):
        camera, person = path.parts[-3][-1], path.parts[-2]
        folder = "bounding_box_train" if int(person) <= 8 else "query" if camera == "1" else "bounding_box_test"
        (tmp_path / "market" / folder).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "market" / folder / f"{person}_c{camera}s1_{path.name}")
    return {"config": "projects/spcl/market.yaml", "data": [f"data.root={tmp_path / 'market'}"]}


@pytest.mark.parametrize(
    ("labeler", "source", "setting"),
    [
        ("spcl", [], "unsupervised"),
        ("hcd", [], "unsupervised"),
        ("dbscan", [], "unsupervised"),
        ("truth", [], "supervised"),
        *((labeler, SOURCE, "domain-adaptive") for labeler in ("spcl", "hcd", "mmt")),
    ],
)
def test_a_labeler_runs_alone_as_visible_only_reid(train, market, registry, labeler, source, setting):
    run = train(*combination(labeler, "none"), *source, **market)
    stored = results(run)
    assert (stored["setting"], [entry["mode"] for entry in stored["results"]]) == (setting, ["single_query"])
    assert runs.evaluate_run(run, ["device=cpu", "precision=fp32"], registry=registry)["results"] == stored["results"]


def test_a_cross_modality_method_refuses_a_visible_only_set(train, market):
    with pytest.raises(UsageError, match=r"no infrared training images.*method\.name=none"):
        train("method.name=otla", **market)
