"""The commands that embed images and keep a gallery."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path

import reidkit

RUN = "a run folder, or its model.safetensors"


def add_commands(add_command: Callable[..., ArgumentParser]) -> None:
    embed_parser = add_command("embed", embed, "turn images into unit vectors")
    embed_parser.add_argument("run", metavar="RUN", help=RUN)
    embed_parser.add_argument("--output", type=Path, metavar="FILE.npz", required=True)

    index_parser = add_command("index", index, "add images to a gallery that can be searched")
    index_parser.add_argument("run", metavar="RUN", help=RUN)
    index_parser.add_argument("--output", metavar="INDEX", required=True, help="a new folder, or an index to add to")
    index_parser.add_argument(
        "--backend", choices=("exact", "faiss"), help="how it is searched from now on (at first: exact)"
    )

    search_parser = add_command("search", search, "find each image's best matches in an index")
    search_parser.add_argument("index", metavar="INDEX")
    search_parser.add_argument("--top", type=int, default=10, help="matches for each image (default: 10)")
    search_parser.add_argument("--threshold", type=float, metavar="COSINE", help="leave out the matches below this")
    search_parser.add_argument("--rerank", action="store_true", help="k-reciprocal re-ranking of the best matches")
    search_parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    search_parser.add_argument("--page", type=Path, metavar="FILE.html", help="also write a page of pictures")

    for parser in (embed_parser, index_parser, search_parser):
        parser.add_argument("images", nargs="+", metavar="IMAGES", help="files, or folders nested in any way")
        parser.add_argument("--modality", choices=("visible", "infrared"), required=True, help="of these images")
        parser.add_argument("--skip-unreadable", action="store_true", help="count broken files, and go on")
        parser.add_argument("--device", default="auto", help="cpu, cuda or cuda:N")
        parser.add_argument("--precision", choices=("auto", "bf16", "fp32"), default="auto")


def embed(args: Namespace) -> None:
    import numpy as np

    from reidkit.utils.files import replacing, require_suffix
    from reidkit.utils.formats import VECTORS

    require_suffix(args.output, ".npz")
    model, paths = reidkit.load(args.run, device=args.device, precision=args.precision), _images(args)
    with replacing(args.output) as scratch, scratch.open("wb") as file:
        vectors, names = model.embed(paths, modality=args.modality).numpy(), list(map(str, paths))
        about = VECTORS.stamp({"modality": args.modality, "model": model.digest})
        np.savez(file, embeddings=vectors, paths=names, **about)
    print(f"{args.output} holds {len(paths):,} vectors of width {vectors.shape[1]}.")


def index(args: Namespace) -> None:
    from reidkit.search import Index

    paths = _images(args)
    gallery = Index(args.output, args.run, device=args.device, precision=args.precision)
    if args.backend:
        gallery.use(args.backend)
    added = gallery.add(paths, modality=args.modality)
    print(f"Added {added:,} new or changed images. {args.output} holds {len(gallery):,}.")


def search(args: Namespace) -> None:
    from reidkit.search import Index
    from reidkit.utils.files import require_suffix

    if args.page:
        require_suffix(args.page, ".html")
    options = {"modality": args.modality, "top": args.top, "threshold": args.threshold, "rerank": args.rerank}
    answers = Index(args.index, device=args.device, precision=args.precision).search(_images(args), **options)
    if args.page:
        from reidkit.reports.matches import write_search_page

        write_search_page(args.page, answers)
    if args.json:
        print(json.dumps(answers, indent=2))
        return
    for answer in answers:
        lines = [f"{rank:4} {each['score']:7.3f}  {each['path']}" for rank, each in enumerate(answer["matches"], 1)]
        print(answer["query"], *(lines or ["     no match"]), sep="\n")


def _images(args: Namespace) -> list[Path]:
    from reidkit.data import find_images
    from reidkit.data.checking import readable

    paths = find_images(args.images)
    return readable(paths) if args.skip_unreadable else paths
