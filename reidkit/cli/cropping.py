"""The command that cuts crops out of a recording."""

from argparse import Namespace
from typing import Any

PURPOSE = "cut a tracker's boxes out of a video, and add them to a manifest"
OPTIONS = ("camera", "output", "modality", "start", "fps", "interval", "min_size", "first_frame", "category")


def add_crop(group: Any) -> None:
    parser = group.add_parser("crop", help=PURPOSE, description=PURPOSE)
    parser.set_defaults(command=crop, plugin=[])
    add = parser.add_argument
    add("source", metavar="VIDEO_OR_FRAMES", help="a video file, or a folder of frames")
    add("--boxes", metavar="FILE", required=True, help="MOT's text file, COCO's .json, or a folder of YOLO's files")
    add("--camera", metavar="NAME", required=True)
    add("--output", metavar="DIR", required=True, help="the crops' folder, whose manifest.csv is added to")
    add("--modality", help="visible or infrared (default: auto, which judges each frame by its colours)")
    add("--start", metavar="TIME", help="of the first frame: seconds, or a date such as 2024-02-01T13:45:10")
    add("--fps", type=float, help="the frame rate of a folder, or in place of a video's own times")
    add("--interval", type=float, metavar="SECONDS", help="between a track's crops (default: 0.5; 0 keeps every box)")
    add("--min-size", type=int, nargs=2, metavar=("HEIGHT", "WIDTH"), help="smaller boxes are dropped (default: 32 12)")
    add("--first-frame", type=int, choices=(0, 1), help="the number that the boxes give the first frame (default: 1)")
    add("--class", dest="category", type=int, metavar="NUMBER", help="the class of people, if it is not the usual one")


def crop(args: Namespace) -> None:
    from reidkit.data import cropping

    given = {name: getattr(args, name) for name in OPTIONS if getattr(args, name) is not None}
    summary = cropping.crop(args.source, args.boxes, **given)
    if not summary.added:
        print(f"{summary.manifest} already has this clip, in {summary.folder}.")
        return
    added = " and ".join(f"{count:,} {modality}" for modality, count in summary.added.items())
    print(f"Added {added} crops to {summary.manifest}, in {summary.folder}.")
    if summary.dropped:
        print(f"Boxes left out: {', '.join(f'{count:,} {reason}' for reason, count in summary.dropped.items())}.")
