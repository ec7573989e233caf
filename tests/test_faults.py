"""Runs that are killed, signalled or out of room. REIDKIT_KILLS=20 is the full test."""

import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch

from reidkit import UsageError
from reidkit.cli import main
from reidkit.data import ImageSet, Preprocessing, Record, decoding, find_images
from reidkit.registry import Registry
from reidkit.training.step import Step
from support import PAIRS, QUICK, TinyBackbone, combination, log, results, same_weights, timeless

KILLS = int(os.environ.get("REIDKIT_KILLS", 2))
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "torch._dynamo", "reidkit.runs", "reidkit.components", "reidkit_asm"])
STORED = ("config.yaml", "inputs.json", "labels.csv", "model.safetensors")


def work(words, started, die_in_write=None, largest_file=None):
    registry, writes = Registry.discover(), itertools.count()
    registry.add("backbone", "tiny", TinyBackbone)
    Registry.discover = lambda: registry

    def die_halfway(descriptor):
        if next(writes) == die_in_write:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = die_halfway
    if largest_file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    torch.set_num_threads(1)
    started.set()
    os._exit(main(words))


def launch(words, kill_after=None, **faults):
    """The exit status, and the seconds that the command ran."""
    started = PROCESSES.Event()
    process = PROCESSES.Process(target=work, args=(list(map(str, words)), started), kwargs=faults)
    process.start()
    assert started.wait(120)
    began = time.perf_counter()
    process.join(120 if kill_after is None else kill_after)
    process.kill()
    process.join()
    return process.exitcode, time.perf_counter() - began


@pytest.fixture
def command(toy_root):
    data = ["data.name=toy", "data.scale=tiny", f"data.root={toy_root}"]
    return ["train", "--resume", "--config", "projects/otla/sysu.yaml", *QUICK, "model.backbone=tiny", *data]


def assert_identical(run, unbroken):
    assert {path.relative_to(run) for path in run.rglob("*")} == {
        path.relative_to(unbroken) for path in unbroken.rglob("*")
    }
    assert all((run / name).read_bytes() == (unbroken / name).read_bytes() for name in STORED)
    assert timeless(run) == timeless(unbroken) and results(run)["results"] == results(unbroken)["results"]


@pytest.mark.parametrize("pair", PAIRS, ids="+".join)
def test_a_run_killed_at_any_moment_resumes_to_the_same_bits(command, tmp_path, pair):
    words, rng, unbroken = [*command, *combination(*pair), "--output"], random.Random(str(pair)), tmp_path / "unbroken"
    status, seconds = launch([*words, unbroken])
    assert status == 0
    # The inputs and the config, a checkpoint and the log for each of the log's lines, and four files at the end.
    writes = 2 + 2 * len(log(unbroken)) + 4
    for number in range(KILLS):
        run = tmp_path / str(number)
        if number % 2:
            assert launch([*words, run], die_in_write=rng.randrange(writes))[0] == -signal.SIGKILL
        else:
            while launch([*words, run], kill_after=rng.uniform(0, seconds))[0] == 0:
                shutil.rmtree(run)
        assert launch([*words, run])[0] == 0
        assert_identical(run, unbroken)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_run_cleanly(cli, command, monkeypatch, tmp_path, number):
    words, step, calls = [*command, "labeler.name=truth", "--output"], Step.__call__, itertools.count()
    cli(*words, "unbroken")
    monkeypatch.setattr(
        Step, "__call__", lambda *args: (next(calls) == 3 and os.kill(os.getpid(), number)) or step(*args)
    )
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    assert "Add --resume" in cli(*words, "run", status=128 + number).err
    signal.signal(signal.SIGINT, handler)
    assert len(log(tmp_path / "run")) == 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    cli(*words, "run")
    assert_identical(tmp_path / "run", tmp_path / "unbroken")


def test_a_checkpoint_that_does_not_fit_leaves_the_last_one(command, tmp_path):
    words, run = [*command, "labeler.name=truth", "--output"], tmp_path / "run"
    assert launch([*words, tmp_path / "unbroken"])[0] == 0
    launch([*words, run], die_in_write=4)
    kept = (run / "checkpoints/train.safetensors").read_bytes()
    assert launch([*words, run], largest_file=len(kept) // 2)[0] == 2
    assert (run / "checkpoints/train.safetensors").read_bytes() == kept
    assert launch([*words, run])[0] == 0
    assert_identical(run, tmp_path / "unbroken")


def test_a_full_disk_at_any_write_is_named(cli, command, monkeypatch, tmp_path):
    words = [*command, "labeler.name=truth", "train.epochs=1", "--output"]
    cli(*words, "unbroken")
    for failing in range(10):
        with monkeypatch.context() as patch:

            def flush(descriptor, writes=itertools.count(-failing)):
                if next(writes) == 0:
                    raise OSError(28, "No space left on device")

            patch.setattr(os, "fsync", flush)
            assert (
                f"Could not write {failing}/" in (message := cli(*words, failing, status=2).err)
                and "No space" in message
            )
        cli(*words, failing)
        assert_identical(tmp_path / str(failing), tmp_path / "unbroken")


@pytest.mark.parametrize("exhaust", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)])
def test_running_out_of_memory_gives_advice(train, monkeypatch, exhaust):
    monkeypatch.setattr(Step, "__call__", lambda *_: exhaust())
    with pytest.raises(UsageError, match=r"too little memory.*precision=bf16.*data\.size"):
        train("labeler.name=truth")


def test_a_run_that_failed_before_its_first_checkpoint_may_start_again_otherwise(train):
    with pytest.raises(UsageError, match=r"gave 0, with 64 left out.*raise labeler\.eps"):
        train(*combination("dbscan", "otla"), "labeler.min_samples=99")
    assert same_weights(train(*combination("dbscan", "otla")), train(*combination("dbscan", "otla"), name="fresh"))


def decode_cached(paths, cache):
    os.environ["REIDKIT_CACHE"], decoding.CACHE_FROM_BYTES = cache, 0
    return np.array(decoding.decode_all(paths, Preprocessing((32, 16))))


def test_two_processes_share_one_cache(toy_root, tmp_path):
    paths = find_images(toy_root) * 5
    with PROCESSES.Pool(2) as pool:
        first, second = pool.starmap(decode_cached, [(paths, str(tmp_path))] * 2, chunksize=1)
    assert (first == second).all() and (first == decoding.decode_all(paths, Preprocessing((32, 16)))).all()
    assert len(list(tmp_path.glob("images/*.u8"))) == 1


def test_a_set_larger_than_the_memory_streams_from_its_cache(tmp_path, monkeypatch):
    preprocessing = Preprocessing((2048, 2048))
    count = 3 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (each := 3 * 2048**2)

    def write_sparse(entry, *_):
        with entry.path.open("wb") as file:
            file.seek(count * each - 1)
            file.write(b"\xff")

    monkeypatch.setenv("REIDKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(decoding.cache, "_write", write_sparse)
    (tmp_path / "a").touch()
    images = ImageSet.load(tmp_path, [Record("a", 0, 1, "visible")] * count, preprocessing, torch.device("cpu"))
    assert [float(batch.sum()) for batch in images.batches(torch.tensor([0, count - 1]), 1)] == [0, 1]
    assert decoding.cache.clear() >= count * each
