import random
from dataclasses import dataclass, replace
from itertools import combinations, product

import pytest
import torch

from reidkit import UsageError
from reidkit.data import Dataset, Record
from reidkit.data.folder import Folder
from reidkit.data.times import parse_time
from reidkit.labeling import ConstraintOptions, Constraints, Partition
from reidkit.labeling.constraints import CROWD
from reidkit.labels import renumber
from reidkit_otla.method import OTLA
from reidkit_otla.options import OtlaOptions
from support import combination, results, write_manifest


def site(root, *rows):
    """Each row is (identity, camera, track, time). The images are called 0.jpg, 1.jpg ... Camera 9 has no name."""
    records = [Record(f"{n}.jpg", row[0], row[1], "visible", *row[2:]) for n, row in enumerate(rows)]
    return Dataset(root, records, [], [], cameras={1: "door", 2: "yard"})


def answers(root, *rows):
    lines = (f"{one}.jpg,{other}.jpg,{answer}" for one, other, answer in rows)
    (root / "pairs.csv").write_text("\n".join(["first,second,answer", *lines]))
    return root / "pairs.csv"


def listed(constraints):
    return [each.tolist() for each in constraints[:4]]


def slow_partition(clusters, groups, named, different, junk, answered, joins):
    nodes = [
        None if j else ("g", g) if g >= 0 else ("c", c) if c >= 0 else None
        for c, g, j in zip(clusters, groups, junk, strict=True)
    ]
    sets = {node: {node} for node in product("cg", range(len(clusters)))}

    def unite(one, other):
        union = sets[one] | sets[other]
        held = {number for kind, number in union if kind == "g"}
        if sum(named[group] for group in held) > 1 or any(set(pair) <= held for pair in different):
            return False
        sets.update(dict.fromkeys(union, union))
        return True

    kept = [(c, g) for c, g, j in zip(clusters, groups, junk, strict=True) if not j]
    for c, g in sorted(set(kept), key=lambda pair: (-kept.count(pair), pair)):
        sizes = sum(each[0] == c for each in kept), sum(each[1] == g for each in kept)
        vouched = any(
            said and not j and pair == [c, g] for *pair, j, said in zip(clusters, groups, junk, answered, strict=True)
        )
        if min(c, g) >= 0 and (vouched or 2 * kept.count((c, g)) > min(sizes)):
            unite(("c", c), ("g", g))
    allowed = [None not in (nodes[a], nodes[b]) and unite(nodes[a], nodes[b]) for a, b in joins]
    classes = [sets[node] if node else None for node in nodes]
    return allowed, renumber(torch.tensor([classes.index(each) if each else -1 for each in classes])).tolist()


def test_a_partition_matches_a_slow_one():
    for seed in range(300):
        rng = random.Random(seed)
        count, most_clusters, most_groups = rng.randint(6, 30), rng.randint(0, 6), rng.randint(0, 6)
        clusters = [rng.randint(-1, most_clusters - 1) for _ in range(count)]
        groups = [rng.choice([-1, rng.randint(-1, most_groups - 1)]) for _ in range(count)]
        named, junk = [rng.random() < 0.3 for _ in range(most_groups)], [rng.random() < 0.1 for _ in range(count)]
        different = [pair for pair in combinations(range(most_groups), 2) if rng.random() < 0.2]
        joins = [rng.sample(range(count), 2) for _ in range(5)]
        pairs = torch.tensor(different, dtype=torch.long).view(-1, 2)
        answered = [rng.random() < 0.1 for _ in range(count)]
        flags = torch.tensor(junk), torch.tensor(answered)
        known = Constraints(torch.tensor(groups), torch.tensor(named, dtype=torch.bool), pairs, *flags)
        partition = Partition(torch.tensor(clusters), known)
        found = [partition.join(*pair) for pair in joins], partition.labels().tolist()
        assert found == slow_partition(clusters, groups, named, different, junk, answered, joins), seed


def test_an_answer_of_same_joins_the_clusters_of_its_two_images():
    said = torch.tensor([True, False, False] * 2)
    known = Constraints.none(6)._replace(groups=said.long() - 1, named=torch.tensor([False]), answered=said)
    assert Partition(torch.tensor([0, 0, 0, 1, 1, 1]), known).labels().tolist() == [0] * 6


def test_tracks_differ_where_one_named_camera_sees_them_at_once(tmp_path):
    rng = random.Random(0)
    spans = [
        (camera, str(n), start := rng.randint(0, 60), start + rng.randint(1, 9))
        for camera in (1, 2, 9)
        for n in range(20)
    ]
    data = site(tmp_path, *((-1, camera, name, time) for camera, name, *ends in spans for time in ends))
    groups, named, different, _ = listed(ConstraintOptions().read(data))
    assert groups == [n // 2 for n in range(120)] and not any(named)
    assert different == [
        [i, j]
        for (i, a), (j, b) in combinations(enumerate(spans), 2)
        if a[0] == b[0] != 9 and max(a[2], b[2]) <= min(a[3], b[3])
    ]
    assert listed(ConstraintOptions(tracks=False).read(data)) == listed(Constraints.none(120))


def test_rounded_times_and_crowds_give_few_pairs(tmp_path):
    minutes = site(tmp_path, *((-1, 1, name, 60.0) for name in "aabb"))
    assert not len(ConstraintOptions().read(minutes).different)
    crowd = site(tmp_path, *((-1, 1, str(n), time) for n in range(500) for time in (0, 1)))
    assert 500 < len(ConstraintOptions().read(crowd).different) <= 500 * CROWD


def test_hidden_identities_change_nothing(tmp_path):
    data = site(tmp_path, *((n % 4, 1, str(n // 3), n / 2) for n in range(24)))
    other = replace(
        data, train=[each._replace(identity=random.Random(each.path).randint(-1, 5)) for each in data.train]
    )
    options = ConstraintOptions(pairs=answers(tmp_path, (0, 5, "same"), (7, 20, "different"), (9, 9, "junk")))
    assert listed(options.read(data)) == listed(options.read(other))
    assert options.setting(data) == options.setting(other) == "partly labelled with tracks"
    options = ConstraintOptions(identities=True)
    assert listed(options.read(data)) != listed(options.read(other))


def test_identities_cross_the_modalities_and_spread_along_tracks(tmp_path):
    data = site(tmp_path, (5, 2), (5, 1, "a"), (-1, 1, "a"), (3, 1), (-1, 1))
    data = replace(data, train=[data.train[0]._replace(modality="infrared"), *data.train[1:]])
    assert listed(ConstraintOptions(identities=True).read(data))[:2] == [[0, 0, 1, -1, 0], [True, True]]


def test_what_the_user_says_wins_over_tracks(tmp_path, caplog):
    switched = [(1, 1, "a"), (-1, 1, "a"), (2, 1, "a"), (-1, 1, "b"), (-1, 1, "b")]
    doubled = [(-1, 2, name, time) for name, time in zip("ccddd", (0, 2, 1, 3, 4), strict=True)]
    pairs = answers(tmp_path, (3, 4, "different"), (5, 7, "same"), (9, 9, "junk"))
    found = ConstraintOptions(identities=True, pairs=pairs).read(site(tmp_path, *switched, *doubled))
    assert listed(found)[:3] == [[0, -1, 1, 2, 3, 4, 4, 4, 4, -1], [True, True, False, False, False], [[2, 3]]]
    assert found.junk.nonzero().tolist() == [[9]] and "2 tracks are not used" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(3, 5, "different"), (3, 4, "same"), (4, 5, "same")], "line 2 says different.*line 3 says same.*line 4"),
        ([(0, 3, "same"), (3, 2, "same")], "0.jpg has the identity '7'.*line 2.*line 3.*2.jpg has the identity '8'"),
        ([(0, 1, "different")], "line 2 says different; 0.jpg has the identity '7'; 1.jpg has"),
        ([(3, 4, "same"), (4, 5, "junk")], "line 3 says junk.*line 2 says same"),
        ([(3, 3, "different")], "line 2 says different of an image and itself"),
        ([(3, 4, "sam")], "line 2: the answer 'sam' is not known"),
        ([(3, 44, "same")], "line 2: 44.jpg is not a training image"),
    ],
)
def test_contradictions_and_mistakes_are_named(tmp_path, rows, message):
    data = site(tmp_path, *((identity, 1) for identity in (7, 7, 8, -1, -1, -1)))
    with pytest.raises(UsageError, match=message):
        ConstraintOptions(identities=True, pairs=answers(tmp_path, *rows)).read(data)


def test_answers_are_read_as_a_spreadsheet_saves_them(tmp_path):
    text = (
        "\ufeffChecked\r\nScore;Answer;First;Second\r\n0,5; SAME ;.\\0.jpg;1.jpg\r\n;;2.jpg;gone.jpg\r\n;Junk;3.jpg\r\n"
    )
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    found = ConstraintOptions(pairs=tmp_path / "pairs.csv").read(site(tmp_path, *[(-1, 1)] * 4))
    assert listed(found) == [[0, 0, -1, -1], [False], [], [False, False, False, True]]


def test_the_setting_names_only_what_was_there_to_use(tmp_path):
    assert ConstraintOptions(pairs=answers(tmp_path, (0, 1, ""))).setting(site(tmp_path, (1, 1))) == "unsupervised"
    assert ConstraintOptions(identities=True).setting(site(tmp_path, (1, 1), (-1, 1))) == "partly labelled"
    assert ConstraintOptions(identities=True).setting(site(tmp_path, (1, 1), (2, 1))) == "supervised"


@pytest.mark.parametrize(
    ("text", "seconds", "clock"),
    [
        ("12,5", 12.5, "seconds"),
        ("0", 0, "seconds"),
        ("1970-01-02", 86400, "local"),
        ("1970/1/2 1:02", 90120, "local"),
        ("2001-09-09T01:46:40.25Z", 1e9 + 0.25, "zoned"),
        ("2001-09-08 22:16:40-03:30", 1e9, "zoned"),
    ],
)
def test_times_are_parsed(text, seconds, clock):
    assert parse_time(text) == (seconds, clock)


def add_tracks(crops, *times):
    """A track for each person under each camera. The times are used in turn."""
    header, *lines = write_manifest(crops).read_text().splitlines()
    lines = [f"{line},{line.split(',')[3]},{times[n % len(times)]}" for n, line in enumerate(lines)]
    (crops / "manifest.csv").write_text("\n".join([f"{header},track,time", *lines]))


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024 10:00"], "line 2: .* is ambiguous"),
        (["45:10.5"], "has no date"),
        (["1.7E+09"], "rounded"),
        (["1700000000000"], "milliseconds"),
        (["2023-02-29"], "does not exist"),
        (["2024-02-01 10:00Z", "2024-02-01 10:00"], "line 3: .* without a time zone, but another is a date with"),
        (["0", "2024-02-01"], "but another is a number of seconds"),
    ],
)
def test_unclear_times_stop_only_what_uses_them(crops, caplog, times, message):
    add_tracks(crops, *times)
    data = Folder(crops).read()
    assert data.track_problem in caplog.text
    assert (ConstraintOptions(tracks=False).read(data).groups < 0).all()
    with pytest.raises(UsageError, match=message):
        ConstraintOptions().read(data)


def test_a_method_gets_its_constraints_and_only_its_runs_notice_a_changed_track(train, registry, crops):
    handed = []

    class Informed(OTLA):
        @dataclass(frozen=True, kw_only=True)
        class Options(OtlaOptions):
            constraints: ConstraintOptions = ConstraintOptions()

        def __init__(self, options: Options, stage, handover):
            super().__init__(options, stage, handover)
            handed.append(handover.constraints)

    def run(name, *more, resume=False):
        words = [*combination("dbscan", "otla"), "method.name=informed", "labeler.epochs=0", "train.epochs=1", *more]
        return results(train(*words, name=name, resume=resume, data=["data.name=folder", f"data.root={crops}"]))

    registry.add("method", "informed", Informed)
    add_tracks(crops, "")
    assert run("with")["setting"] == "unsupervised with tracks"
    assert run("without", "method.constraints.tracks=false")["setting"] == "unsupervised"
    tracks = {(record.camera, record.identity) for record in Folder(crops).read().train}
    assert [len(each.named) for each in handed] == [len(tracks), 0]
    (crops / "manifest.csv").write_text((crops / "manifest.csv").read_text().replace("train,0001", "train,x", 1))
    run("without", "method.constraints.tracks=false", resume=True)
    with pytest.raises(UsageError, match="1 changed"):
        run("with", resume=True)
