"""The command `reidkit review`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="RUN")
    parser.add_argument("--random", type=int, default=100, metavar="N", help="pairs that measure (default: 100)")
    parser.add_argument("--chosen", type=int, default=100, metavar="N", help="pairs that teach (default: 100)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--output", metavar="FILE.html", help="default: RUN/review.html")
    either.add_argument("--answers", type=Path, metavar="FILE.csv", help="estimate the accuracy from the saved answers")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="data.* for other images, device or precision"
    )


def review(args: Namespace) -> None:
    from reidkit.runs import reviewing

    if args.answers is None:
        page = reviewing.review(args.folder, args.overrides, output=args.output, random=args.random, chosen=args.chosen)
        print(f"Open {page} in a browser. Then give the file that it saves to --answers.")
        return
    found, trained = reviewing.reviewed_accuracy(args.folder, args.answers)
    low, high = found.interval
    print(
        f"Rank-1 is about {found.rank1:.1%}, with a 95% confidence interval of {low:.1%} to {high:.1%}.",
        f"In the random sample, {found.right} best matches are right, {found.wrong} wrong and {found.unsure} not sure.",
        "This is the share of the images whose best match, among all those of the other modality, is the same person. "
        "With one modality, the search is among the other cameras.",
        "These are training images. The figure for new people is likely to be lower."
        if trained
        else "The run did not train on these images.",
        sep="\n",
    )
