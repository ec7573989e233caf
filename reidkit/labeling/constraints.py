"""What a user knows of the training images, from tracks, identities and answers, as constraints on clustering."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from reidkit.data import MODALITIES, UNKNOWN, Dataset, Record
from reidkit.data.layout import spellings
from reidkit.errors import UsageError
from reidkit.labeling.disjoint_sets import DisjointSets
from reidkit.labeling.pair_files import read_pairs
from reidkit.labeling.partition import Constraints

logger = logging.getLogger(__name__)

CROWD = 64
"""A track is kept apart from at most this many of those in view when it starts, so that the work stays linear."""


@dataclass(frozen=True)
class ConstraintOptions:
    """What a method may know of the training images. Its options hold this as the field `constraints`."""

    tracks: bool = True
    """One track is one person, and two tracks that one camera sees at once are two."""
    identities: bool = False
    """Use the identities that the data set gives, whether of some training images or of all."""
    pairs: Path | None = None
    """A CSV file with the columns first, second and answer, which is same, different or junk."""

    def read(self, dataset: Dataset) -> Constraints:
        """Return the constraints on the visible training images, followed by the infrared ones.

        Identities and answers must agree with each other. A track that disagrees with them is not used.
        """
        if self.tracks and dataset.track_problem:
            raise UsageError(f"{dataset.track_problem} Mend the manifest, or set method.constraints.tracks=false.")
        known = _Knowledge([record for modality in MODALITIES for record in dataset.training(modality)])
        if self.identities:
            known.add_identities(dataset.names)
        if self.pairs:
            known.add_answers(self.pairs)
        if self.tracks:
            known.add_tracks(dataset.cameras)
        return known.constraints()

    def setting(self, dataset: Dataset) -> str:
        """Return the name, for results.json, of the supervision that these options find in the data set."""
        if self.identities and all(record.identity != UNKNOWN for record in dataset.train):
            return "supervised"
        stated = replace(self, tracks=False).read(dataset)
        setting = "partly labelled" if len(stated.named) or stated.junk.any() else "unsupervised"
        tracked = self.tracks and any(record.track is not None for record in dataset.train)
        return f"{setting} with tracks" if tracked else setting


class _Knowledge:
    """Sets of images that show one person. The surest statements are added first."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.people = DisjointSets([False] * len(records))
        self.grouped: set[int] = set()
        self.junk: set[int] = set()
        self.answered: set[int] = set()
        self.different: list[tuple[int, int]] = []
        self.identities: dict[int, str] = {}
        """The statement that gives each image its identity."""
        self.same: defaultdict[int, list[tuple[int, list[str]]]] = defaultdict(list)
        """For each image, those said to be the same person, with the statements that say so."""

    def add_identities(self, names: Mapping[int, str]) -> None:
        firsts: dict[int, int] = {}
        for row, record in enumerate(self.records):
            if record.identity != UNKNOWN:
                self.identities[row] = f"{record.path} has the identity '{names.get(record.identity, record.identity)}'"
                first = firsts.setdefault(record.identity, row)
                self.people.named[first] = True
                self._add_same(first, row, [self.identities[first], self.identities[row]])
        if not firsts:
            raise UsageError("constraints.identities is set, but no training image has one. A manifest can give them.")

    def add_answers(self, path: Path) -> None:
        rows = {record.path: row for row, record in enumerate(self.records)}

        def find(image: str, where: str) -> int:
            if (name := next(filter(rows.__contains__, spellings(image)), None)) is None:
                raise UsageError(f"{where}: {image} is not a training image. Paths start from data.root.")
            return rows[name]

        answers: defaultdict[str, list[tuple[int, int, str]]] = defaultdict(list)
        for first, second, answer, where in read_pairs(path):
            answers[answer].append((find(first, where), find(second, where), f"{where} says {answer}"))
        for one, other, statement in answers["same"]:
            self.answered.update((one, other))
            if not self._add_same(one, other, [statement]):
                raise _contradiction(*self._why_named(one), statement, *self._why_named(other))
        for one, other, statement in answers["different"]:
            if not self._add_different(one, other):
                raise _contradiction(statement, *self._why_same(one, {other})[1])
        for row, _, statement in answers["junk"]:
            if row in self.same:
                raise _contradiction(statement, self.identities.get(row) or self.same[row][0][1][0])
            self.junk.add(row)

    def add_tracks(self, named_cameras: Mapping[int, str]) -> None:
        tracks: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for row, record in enumerate(self.records):
            if record.track is not None and row not in self.junk:
                tracks[record.camera, record.track].append(row)
        times: defaultdict[int, dict[int, list[float]]] = defaultdict(dict)
        switched = []
        for (camera, name), rows in tracks.items():
            if not self.people.unite(*rows):
                switched.append(f"'{name}' with {self.records[rows[0]].path}")
                continue
            self.grouped.update(rows)
            # Images without a camera's name may come from several, which can see one person at once.
            if camera in named_cameras and (seen := [t for row in rows if (t := self.records[row].time) is not None]):
                times[camera][rows[0]] = seen
        for of_camera in times.values():
            for one, other in _at_once(of_camera):
                self._add_different(one, other)
        if switched:
            message = "%d tracks are not used, since the identities or answers show two people in them, such as %s."
            logger.warning(message, len(switched), switched[0])

    def constraints(self) -> Constraints:
        """Groups are numbered by first appearance, so the identities' own numbers leave no trace."""
        groups, junk = [-1] * len(self.records), [row in self.junk for row in range(len(self.records))]
        numbers: dict[int, int] = {}
        for row in sorted(self.grouped - self.junk):
            groups[row] = numbers.setdefault(self.people.root(row), len(numbers))
        different = {tuple(sorted((groups[one], groups[other]))) for one, other in self.different}
        return Constraints(
            torch.tensor(groups, dtype=torch.long),
            torch.tensor([self.people.named[root] for root in numbers], dtype=torch.bool),
            torch.tensor(sorted(pair for pair in different if pair[0] >= 0), dtype=torch.long).view(-1, 2),
            torch.tensor(junk, dtype=torch.bool),
            torch.tensor([row in self.answered for row in range(len(junk))], dtype=torch.bool),
        )

    def _add_same(self, one: int, other: int, statements: list[str]) -> bool:
        if allowed := self.people.unite(one, other):
            self.grouped.update((one, other))
            self.same[one].append((other, statements))
            self.same[other].append((one, statements))
        return allowed

    def _add_different(self, one: int, other: int) -> bool:
        if allowed := self.people.separate(one, other):
            self.grouped.update((one, other))
            self.different.append((one, other))
        return allowed

    def _why_named(self, row: int) -> list[str]:
        named, statements = self._why_same(row, set(self.identities))
        return [self.identities[named], *statements]

    def _why_same(self, start: int, ends: set[int]) -> tuple[int, list[str]]:
        """The nearest of `ends`, and the chain of statements that makes it the same person as `start`."""
        chains: dict[int, list[str]] = {start: []}
        queue = [start]
        for row in queue:
            if row in ends:
                break
            for other, statements in self.same[row]:
                if other not in chains:
                    chains[other] = chains[row] + statements
                    queue.append(other)
        return row, chains[row]


def _at_once(times: Mapping[int, Sequence[float]]) -> Iterator[tuple[int, int]]:
    """The pairs among one camera's tracks whose times overlap."""
    # A track has one box in a frame. If it has two at one time, times were rounded, and a shared end proves nothing.
    rounded = any(len(set(each)) < len(each) for each in times.values())
    in_view: list[tuple[float, int]] = []
    for start, end, track in sorted((min(each), max(each), track) for track, each in times.items()):
        while in_view and (in_view[0][0] <= start if rounded else in_view[0][0] < start):
            heapq.heappop(in_view)
        yield from ((other, track) for _, other in in_view[:CROWD])
        heapq.heappush(in_view, (end, track))


def _contradiction(*statements: str) -> UsageError:
    distinct = list(dict.fromkeys(statements))
    if len(distinct) == 1:
        return UsageError(f"{distinct[0]} of an image and itself.")
    return UsageError(f"These cannot all be true: {'; '.join(distinct)}. Correct one, or clear its answer.")
