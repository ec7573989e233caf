"""Embedding with SWIFT's default model: the int8 file beside the float32 file and torch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import reidkit
from benchmarks.harness import Bench, Case
from reidkit.data import MODALITIES, Preprocessing, Record
from reidkit.data.decoding import decode
from reidkit.data.toy import Toy
from reidkit.evaluation import evaluate

BATCH = 16


def scale(bench: Bench) -> str:
    return bench.pick("tiny", "small", "small")


def build(bench: Bench) -> None:
    from reidkit.export import export_onnx
    from reidkit.runs.exporting import export_int8

    settings = [f"data.scale={scale(bench)}", "train.epochs=0", "train.report=false", "device=cpu"]
    reidkit.train("projects/swift/toy.yaml", settings, output=(run := bench.scratch / "swift"))
    export_onnx(run, bench.scratch / "float32.onnx")
    export_int8(run, bench.scratch / "int8.onnx")


def embedding(form: str, bench: Bench) -> tuple[float, str]:
    """Seconds for an image that is already decoded and of the model's size."""
    import onnxruntime

    model, dataset = reidkit.load(bench.scratch / "swift", device="cpu"), Toy(scale=scale(bench)).read()
    sides = [dataset.testing(modality) for modality in MODALITIES]
    pixels = [read(dataset.root, records, model.preprocessing) for records in sides]
    if form != "torch":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(bench.scratch / f"{form}.onnx", options, ["CPUExecutionProvider"])

    def embed(side: int) -> np.ndarray:
        if form == "torch":
            return model.embed(list(map(Image.fromarray, pixels[side])), modality=MODALITIES[side]).numpy()
        batches = np.split(pixels[side], range(BATCH, len(pixels[side]), BATCH))
        feeds = ({"images": each, "infrared": np.full(len(each), bool(side))} for each in batches)
        return np.concatenate([session.run(None, feed)[0] for feed in feeds])

    gallery_ids, query_ids = ([record.identity for record in records] for records in sides)
    scores = evaluate(embed(1), embed(0), query_ids=query_ids, gallery_ids=gallery_ids, protocol="regdb")
    precision = ", bf16" if form == "torch" and model.encoder.bf16 else ""
    return bench.time(partial(embed, 0)) / len(pixels[0]), f"mAP {100 * scores.mAP:.1f}{precision}"


def read(root: Path, records: Sequence[Record], preprocessing: Preprocessing) -> np.ndarray:
    return np.stack([decode(root / record.path, preprocessing) for record in records])


CASES = [
    Case(
        "int8",
        lambda bench: "one image, on the CPU",
        {
            "reidkit export --int8": partial(embedding, "int8"),
            "reidkit, torch (target: 2)": partial(embedding, "torch"),
            "reidkit export (target: 3)": partial(embedding, "float32"),
        },
        build,
    )
]
