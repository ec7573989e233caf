"""A caller's images, with what a manifest or the arguments say of each."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from reidkit.data import Modality, find_images
from reidkit.data.inputs import Boxes, Channels, Images, Source, as_inputs, named_modality
from reidkit.data.manifest import read_manifest
from reidkit.data.times import Time
from reidkit.errors import UsageError
from reidkit.search.selection import as_name, as_time

Modalities = str | Iterable[str]


class Item(NamedTuple):
    image: Source
    modality: Modality
    camera: str | None = None
    track: str | None = None
    name: str | None = None
    time: Time | None = None

    def label(self) -> str:
        """A file's path as it was given. An image in memory is named after its pixels."""
        if isinstance(self.image, Path):
            return str(self.image)
        return f"memory:{hashlib.sha256(self.image.tobytes()).hexdigest()[:16]}"


def is_manifest(place: object) -> bool:
    return isinstance(place, str | os.PathLike) and Path(place).suffix.lower() == ".csv" and not Path(place).is_dir()


def manifest_items(path: Path, root: Path | None = None) -> list[Item]:
    """A row's identity is its name. Paths start from `root`, or else from the manifest's folder."""
    root = root or path.parent
    rows = read_manifest(path, root)
    return [Item(root / row.path, row.modality, row.camera, row.track, row.identity, row.time) for row in rows]


def as_items(
    images: Images | Iterable[Item],
    modality: Modalities | None,
    channels: Channels = "rgb",
    boxes: Boxes | None = None,
    root: Path | None = None,
) -> list[Item]:
    """Folders are opened. Of a manifest, one `modality` chooses the rows."""
    listed = isinstance(images, Iterable) and not (isinstance(images, str | bytes) or hasattr(images, "ndim"))
    given: list[Any] = list(images) if listed else [images]  # type: ignore[arg-type]
    if all(isinstance(each, Item) for each in given):
        return given
    if all(map(is_manifest, given)):
        items = [item for each in given for item in manifest_items(Path(each), root)]
        return items if modality in (None, "auto") else _of_modality(items, modality)
    if any(map(is_manifest, given)):
        raise UsageError("Give manifests or images, and not both at once.")
    if modality is None:
        raise UsageError("Say which modality these images are from, with --modality, or list them in a manifest.")
    opened = [each for one in given for each in (find_images(one) if isinstance(one, str | os.PathLike) else [one])]
    items = list(map(Item, *as_inputs(opened, modality, channels=channels, boxes=boxes)))
    repeats = isinstance(modality, str) and all(isinstance(item.image, Path) for item in items)
    return list(dict.fromkeys(items)) if repeats else items


def details(count: int, **given: Any) -> list[dict[str, Any]]:
    """Each image's camera, track, name and time, where each was given once for all or once for each."""
    found: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, value in given.items():
        if value is None:
            continue
        value = value.tolist() if hasattr(value, "tolist") else value
        single = isinstance(value, str | Time) or not isinstance(value, Iterable)
        read = as_time if key == "time" else cache(partial(as_name, what=key))
        values = list(map(read, [value] if single else value))
        if not single and len(values) != count:
            raise UsageError(f"There are {count} images and {len(values)} values of {key}. Give one, or one for each.")
        for fields, each in zip(found, values * count if single else values, strict=True):
            fields[key] = each
    return found


def tracks_of(items: list[Item]) -> list[list[int]]:
    """The places of each track's images. An image without a track stands alone."""
    tracks: dict[object, list[int]] = {}
    for place, item in enumerate(items):
        tracks.setdefault((item.modality, item.camera, item.track) if item.track else place, []).append(place)
    return list(tracks.values())


def _of_modality(items: list[Item], modality: Any) -> list[Item]:
    named = named_modality(modality)
    if not (chosen := [item for item in items if item.modality == named]):
        raise UsageError(f"The manifest has no {named} image. Leave out --modality to take all of its rows.")
    return chosen
