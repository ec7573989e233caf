import pytest

from reidkit import UsageError, runs
from support import SOURCE, combination, log, results, same_weights

LABELERS = ["spcl", "hcd", "mmt", "dbscan", "truth"]
ASSIGNERS = ["ot", "pgm", "asm", "truth", "none"]
PROMISED = sorted(
    {(labeler, method, "") for labeler in LABELERS for method in ("otla", "asm", "pgm", "adca", "bmil")}
    | {("dbscan", method, assigner) for method in ("otla", "asm", "pgm") for assigner in ASSIGNERS}
    - {("dbscan", "otla", "asm")}
)


@pytest.mark.parametrize(("labeler", "method", "assigner"), PROMISED)
def test_the_combination_trains(train, labeler, method, assigner):
    run = train(*combination(labeler, method, assigner), "train.epochs=2", "train.evaluate_every=0")
    first, second, _ = log(run, "train")
    assert 0 < first["loss"] != second["loss"] > 0
    if method in ("otla", "asm", "pgm"):
        linked = second["infrared/empty_classes"] < second["visible/clusters"]
        assert linked == (assigner != "none")


@pytest.mark.parametrize("method", ["asm", "pgm"])
def test_true_labels_and_links_are_all_right(train, method):
    assert results(train(*combination("truth", method, "truth")))["labels"]["infrared/accuracy"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["assigner.name=asm"], "needs scores from channel-augmented visible images"),
        (["method.name=adca", "assigner.name=ot"], "adca takes no assigner"),
        (["method.name=bmil", "assigner.name=truth"], "bmil takes no assigner"),
        (["method.name=none", "assigner.name=pgm"], "none takes no assigner"),
        (["labeler.name=mmt"], "either a source set"),
        (["labeler.name=dbscan", *SOURCE], "takes no source set"),
        (["source.root=somewhere"], r"source\.name is not set"),
        (["method.name=asm"], r"Only ResNets.*model\.non_local=0"),
        (["model.two_stems=true", "model.backbone=timm", "model.variant=test_resnet"], r"model\.two_stems=false"),
        (["model.backbone=timm", "model.variant=resnet_18"], "Did you mean 'resnet18'"),
    ],
)
def test_what_cannot_work_is_refused_before_any_training(train, tmp_path, options, reason):
    with pytest.raises(UsageError, match=reason):
        train(*options)
    assert not (tmp_path / "run").exists()


def test_neither_the_data_set_nor_a_copy_can_be_its_source(train, toy_root):
    for source in (["source.name=sysu", f"source.root={toy_root}"], ["source.name=toy", "source.scale=tiny"]):
        with pytest.raises(UsageError, match="would leak"):
            train(*source)


def test_the_second_stage_starts_from_the_first_stages_last_weights(train):
    run = train(*combination("dbscan", "asm"), "train.epochs=0")
    assert results(run)["results"][0]["mAP"] == log(run, "labeler")[-2]["test/mAP"]


def test_a_run_can_start_from_anothers_whole_model(train):
    first = train(*combination("dbscan", "pgm"))
    lengths = ["labeler.epochs=0", "train.epochs=0", f"model.weights={first / 'model.safetensors'}"]
    assert same_weights(first, train(*combination("dbscan", "pgm"), *lengths, name="second"))


def test_a_timm_backbone_trains_and_loads_again(train, registry):
    vit = ["model.backbone=timm", "model.variant=test_vit", "model.arguments={dynamic_img_size: true, depth: 1}"]
    run = train("labeler.name=truth", *vit)
    assert runs.evaluate_run(run, ["precision=fp32"], registry=registry)["results"] == results(run)["results"]
