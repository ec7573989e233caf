"""The commands that embed images and keep a gallery. Each imports what it needs, so that --help is quick."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import reidkit
from reidkit.errors import UsageError

if TYPE_CHECKING:
    from reidkit.search import Filter, Index
    from reidkit.search.calibration import Evidence
    from reidkit.search.items import Item

RUN = "a run folder, or its model.safetensors"
IMAGES = "files, folders nested in any way, or a manifest"


def add_commands(command: Callable[..., ArgumentParser]) -> None:
    parser = command("embed", embed, "turn images into unit vectors")
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument("--output", type=Path, metavar="FILE.npz", required=True)
    _add_images(parser, "+")

    parser = command("index", index, "add images to a gallery that can be searched")
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument("--output", metavar="INDEX", required=True, help="a new folder, or an index to add to")
    parser.add_argument("--camera", metavar="NAME", help="of all these images")
    parser.add_argument("--backend", choices=("exact", "faiss"), help="how it is searched from now on (first: exact)")
    _add_images(parser, "+")

    parser = command("search", search, "find the best matches of each image or track in an index")
    parser.add_argument("index", metavar="INDEX")
    _add_images(parser, "*")
    parser.add_argument("--as-track", action="store_true", help="IMAGES show one person, and are one query")
    parser.add_argument("--track", metavar="NAME", help="the query is this track of the index")
    parser.add_argument("--track-camera", metavar="NAME", help="its camera, if several have such a track")
    parser.add_argument("--stdin", action="store_true", help="answer each line of input with a line of JSON")
    parser.add_argument("--in", dest="within", metavar="MODALITY", help="to search, or any (default: the other one)")
    _add_filters(parser)
    parser.add_argument("--top", type=int, default=10, help="matches for each query (default: 10)")
    parser.add_argument("--each-image", action="store_true", help="list every image, and not each track's best")
    parser.add_argument("--threshold", type=float, metavar="COSINE", help="leave out the matches below this")
    parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking of the best matches")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--page", type=Path, metavar="FILE.html", help="also write a page of pictures")

    parser = command("remove", remove, "erase from an index the images that meet all the conditions")
    parser.add_argument("index", metavar="INDEX")
    parser.add_argument("images", nargs="*", metavar="IMAGES", help=IMAGES)
    parser.add_argument("--track", action="append", metavar="NAME", help="only this track")
    _add_filters(parser)
    parser.add_argument("--missing", action="store_true", help="only images whose files have gone")

    parser = command("calibrate", calibrate, "set an index's threshold for a rate of false alarms")
    parser.add_argument("index", metavar="INDEX")
    parser.add_argument("evidence", type=Path, metavar="FILE.csv", help="a manifest with identities, or answers")
    parser.add_argument("--rate", type=float, default=0.1, help="the share of strangers who match (default: 0.1)")
    parser.add_argument("--root", type=Path, metavar="DIR", help="where the file's paths start")
    _add_runtime(parser)


def _add_images(parser: ArgumentParser, count: str) -> None:
    parser.add_argument("images", nargs=count, metavar="IMAGES", help=IMAGES)
    parser.add_argument("--modality", help="of these images: visible, infrared or auto")
    parser.add_argument("--root", type=Path, metavar="DIR", help="where a manifest's paths start (default: beside it)")
    parser.add_argument("--skip-unreadable", action="store_true", help="count broken files, and go on")
    _add_runtime(parser)


def _add_runtime(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
    parser.add_argument("--precision", choices=("auto", "bf16", "fp16", "fp32"), default="auto")


def _add_filters(parser: ArgumentParser) -> None:
    parser.add_argument("--camera", action="append", metavar="NAME", help="only this camera's images")
    parser.add_argument("--name", action="append", metavar="NAME", help="only images with this identity")
    parser.add_argument("--after", metavar="TIME", help="only images from this time on")
    parser.add_argument("--before", metavar="TIME", help="only images before this time")


def embed(args: Namespace) -> None:
    import numpy as np

    from reidkit.utils.files import replacing, require_suffix
    from reidkit.utils.formats import VECTORS

    require_suffix(args.output, ".npz")
    model, items = reidkit.load(args.run, device=args.device, precision=args.precision), _items(args)
    modalities = [item.modality for item in items]
    with replacing(args.output) as scratch, scratch.open("wb") as file:
        vectors = model.embed([item.image for item in items], modality=modalities).numpy()
        modality = modalities[0] if len(set(modalities)) == 1 else modalities
        about = VECTORS.stamp({"modality": modality, "model": model.digest})
        np.savez(file, embeddings=vectors, paths=[item.label() for item in items], **about)
    print(f"{args.output} holds {len(items):,} vectors of width {vectors.shape[1]}.")


def index(args: Namespace) -> None:
    from reidkit.search import Index

    items = _items(args)
    gallery = Index(args.output, args.run, device=args.device, precision=args.precision)
    if args.backend:
        gallery.use(args.backend)
    added = gallery.add(items, camera=args.camera)
    print(f"Added {added:,} new or changed images. {args.output} holds {len(gallery):,}.")


def search(args: Namespace) -> None:
    from reidkit.search import Index
    from reidkit.utils.files import require_suffix

    if [bool(args.images), args.track is not None, args.stdin].count(True) != 1:
        raise UsageError("Say what to search for, in one way: IMAGES, --track NAME or --stdin.")
    if args.track_camera is not None and args.track is None:
        raise UsageError("--track-camera says whose --track is meant. To search one camera's images, use --camera.")
    if args.page:
        require_suffix(args.page, ".html")
    options = {key: getattr(args, key) for key in ("top", "threshold", "rerank", "within", "each_image")}
    options["where"] = _filter(args)
    gallery = Index(args.index, device=args.device, precision=args.precision)
    if args.stdin:
        return _serve(gallery, args, options)
    if args.images:
        answers = gallery.search(_items(args), as_track=args.as_track, **options)
    else:
        answers = [gallery.search_track(args.track, camera=args.track_camera, modality=args.modality, **options)]
    if args.page:
        from reidkit.reports.matches import write_search_page

        write_search_page(args.page, answers)
    if args.json:
        print(json.dumps(answers, indent=2))
        return
    for answer in answers:
        lines = [_line(rank, match) for rank, match in enumerate(answer["matches"], 1)]
        print(answer["query"], *(lines or ["     no match"]), sep="\n")


def remove(args: Namespace) -> None:
    from reidkit.search import Index

    gallery = Index(args.index, device="cpu")
    count = gallery.remove(args.images or None, where=_filter(args, args.track), missing=args.missing)
    done = f"Erased {count:,} images" if count else "No image meets the conditions, so none was erased"
    print(f"{done}. {args.index} holds {len(gallery):,}.")


def calibrate(args: Namespace) -> None:
    from tabulate import tabulate

    from reidkit.search import Index
    from reidkit.search.calibration import is_answers

    gallery = Index(args.index, device=args.device, precision=args.precision)
    evidence = _answers_evidence(args, gallery) if is_answers(args.evidence) else args.evidence
    curves, sizes = gallery.calibrate(evidence, args.rate, root=args.root).curves, gallery.sizes()
    rows = [
        (f"{each.query} {'track' if each.pooled else 'image'}", each.gallery, size, each.at(size), int(each.sizes[-1]))
        for each in curves
        if (size := sizes[each.gallery])
    ]
    print(tabulate(rows, ("Query", "Gallery", "Images", "Threshold", "Vouched up to"), floatfmt=".3f", intfmt=","))
    print(f"\nAbout {100 * args.rate:g}% of searches for someone who is not in {args.index} will find a match.")


def _answers_evidence(args: Namespace, gallery: "Index") -> list["Evidence"]:
    from reidkit.data.folder import Folder
    from reidkit.search.calibration import answers_evidence

    if args.root is None:
        raise UsageError(f"{args.evidence} holds answers. Add --root DIR, the folder of crops that was reviewed.")
    dataset = Folder(args.root).read()
    modalities = {record.path: record.modality for record in dataset.train}
    return answers_evidence(args.evidence, dataset.root, modalities, gallery.model)


def _serve(gallery: "Index", args: Namespace, options: Mapping[str, Any]) -> None:
    from reidkit.search.answering import Options
    from reidkit.search.lines import answer_line

    if args.page:
        raise UsageError("--stdin answers in JSON, and writes no --page.")
    Options(**options)
    gallery.model  # noqa: B018 - the first line should not wait for it
    for line in sys.stdin.buffer:
        print(answer_line(gallery, line, {**options, "modality": args.modality}), flush=True)


def _filter(args: Namespace, track: list[str] | None = None) -> "Filter":
    from reidkit.search import Filter

    return Filter(args.camera, track, args.name, args.after, args.before)


def _items(args: Namespace) -> list["Item"]:
    from reidkit.data import find_images
    from reidkit.data.checking import readable
    from reidkit.search.items import as_items, is_manifest

    if args.skip_unreadable and not any(map(is_manifest, args.images)):
        # Before a modality is judged from the pixels.
        return as_items(readable(find_images(args.images)), args.modality)
    items = as_items(args.images, args.modality, root=args.root)
    if args.skip_unreadable:
        whole = set(readable([Path(item.label()) for item in items]))
        return [item for item in items if item.image in whole]
    return items


def _line(rank: int, match: Mapping[str, Any]) -> str:
    known = [f"{key} {match[key]}" for key in ("name", "camera", "track", "time", "file") if key in match]
    return f"{rank:4} {match['score']:7.3f}  {match['path']}" + (f"  ({', '.join(known)})" if known else "")
