"""Images in memory, and modalities that are judged from the pixels."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from matplotlib import colormaps
from PIL import Image

from reidkit.data import Preprocessing, as_inputs, decoding
from reidkit.data.folder import Folder
from reidkit.data.formats import read_image
from reidkit.data.spectrum import look_of
from reidkit.errors import UsageError
from reidkit.evaluation import evaluate
from reidkit.inference import Model
from reidkit.models import Architecture, Encoder, resnet18
from support import assert_near

PIXELS = np.random.default_rng(0).integers(60, 190, (40, 20, 3), dtype=np.uint8)
GREY = PIXELS[..., [0, 0, 0]]
TINTED = np.uint8(GREY * (1, 0.8, 0.95))
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.fixture(scope="module")
def model():
    encoder = Encoder(resnet18(), Architecture(two_stems=True)).eval()
    torch.nn.init.normal_(encoder.backbone.infrared_stem.conv1.weight, std=0.02)
    return Model(encoder, {}, Preprocessing((32, 16)), mirror=False)


def pixels_of(images, **options):
    return np.stack([read_image(each) for each in as_inputs(images, "visible", **options).images])


def test_one_picture_gives_the_same_pixels_however_it_is_passed(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "a.png")
    forms = [path, str(path), np.array([str(path)]), Image.open(path), PIXELS, PIXELS[None], TENSOR, TENSOR[None] / 255]
    for form in [*forms, *([each] for each in forms), iter([PIXELS]), (TENSOR / 255).half()]:
        assert np.array_equal(pixels_of(form), PIXELS[None])
    assert (pixels_of([PIXELS[..., ::-1], TENSOR.flip(0), path], channels="bgr") == PIXELS).all()
    frame = np.pad(PIXELS, ((5, 0), (3, 9), (0, 0)))
    assert (pixels_of(frame, boxes=torch.tensor([[3, 5, 23, 45], [2.6, 5.4, 23.2, 99]])) == PIXELS).all()
    for values in (GREY[..., 0], 7000 + GREY[..., 0].astype(np.uint16), np.dstack([PIXELS, GREY[..., 0]])):
        Image.fromarray(values).save(path)
        assert np.array_equal(pixels_of(values), pixels_of(path))


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (TENSOR.numpy(), {}, "shape"),
        (torch.from_numpy(PIXELS), {}, "shape"),
        (TENSOR / 64 - 2, {}, "before any normalisation"),
        (None, {}, "not NoneType"),
        (PIXELS, {"channels": "gbr"}, "'rgb' or 'bgr'"),
        (PIXELS, {"modality": ["ir", "ir"]}, "1 images and 2 modalities"),
        (PIXELS, {"modality": "sonar"}, "Unknown modality"),
        (PIXELS, {"boxes": [[1, 2, 13, 14, 0.9]]}, "four finite numbers"),
        (PIXELS, {"boxes": [[0.1, 0.1, 0.9, 0.9]]}, "in pixels"),
        ([PIXELS, PIXELS], {"boxes": []}, "one frame"),
        (TINTED, {"modality": "auto"}, "Image 0 is neither"),
    ],
)
def test_other_input_is_refused_with_what_to_pass(images, options, message):
    with pytest.raises(UsageError, match=message):
        as_inputs(images, **{"modality": "visible"} | options)


def test_each_image_has_its_own_modality_in_any_thread(model, monkeypatch):
    images, names = [PIXELS, GREY] * 6, ["RGB", "thermal"] * 6
    together = model.embed(images, modality=names)
    assert_near(model.embed(images, modality="auto"), together)
    assert not torch.allclose(model.embed(GREY, modality="visible")[0], together[1], atol=1e-3)
    assert model.embed(PIXELS, boxes=np.empty((0, 4)), modality="auto").shape == (0, 512)
    monkeypatch.delattr(decoding, "ThreadPoolExecutor")
    monkeypatch.delattr(decoding, "progress")
    with ThreadPoolExecutor(4) as pool:
        apart = list(pool.map(lambda image, name: model.embed(paths=image, modality=name), images, names))
    assert_near(torch.cat(apart), together)


@pytest.mark.parametrize("palette", ["jet", "turbo", "inferno", "magma", "plasma", "viridis", "hot", "rainbow"])
def test_false_colour_is_known_after_compression(palette):
    heat = np.asarray(Image.fromarray(GREY[::4, ::4, 0]).resize((64, 128)))
    Image.fromarray(colormaps[palette](heat, bytes=True)[..., :3]).save(file := io.BytesIO(), "JPEG")
    # Matplotlib's rainbow is pale, so it is only asked about.
    assert look_of(Image.open(file)) == ("unclear" if palette == "rainbow" else "false colour")


def test_auto_in_a_manifest_settles_an_unclear_image_by_its_track_or_asks(tmp_path):
    for name, values in {"a": PIXELS, "b": GREY, "c": TINTED}.items():
        Image.fromarray(values).save(tmp_path / f"{name}.png")
    text = "path,modality,camera,track\na.png,auto,gate,1\nb.png,Auto,gate,2\nc.png,auto,gate,{}\n"
    (tmp_path / "manifest.csv").write_text(text.format(2))
    assert [each.modality for each in Folder(tmp_path).read().train] == ["visible", "infrared", "infrared"]
    (tmp_path / "manifest.csv").write_text(text.format(3))
    with pytest.raises(UsageError, match=r"line 4: c.png is neither"):
        Folder(tmp_path).read()


def test_identities_as_text_score_as_their_numbers_do():
    ids, names = np.arange(24) % 6 - 1, np.array(["ann", "bob", "7", "é", "007", "-1"])
    options = {
        "distance": torch.rand(4, 20),
        "query_cameras": [1] * 4,
        "gallery_cameras": [2] * 20,
        "protocol": "market",
    }
    wanted = evaluate(query_ids=ids[1:5], gallery_ids=ids[4:], **options)
    assert evaluate(query_ids=list(names[ids[1:5]]), gallery_ids=names[ids[4:]], **options).mAP == wanted.mAP
    with pytest.raises(UsageError, match="all integers or all text"):
        evaluate(query_ids=ids[1:5], gallery_ids=names[ids[4:]], **options)
