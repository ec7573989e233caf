import pytest

from recorded_graph import RecordedGraph, pretend_to_capture
from reidkit.runs import doctor


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setitem(doctor.WORKLOADS, "cpu", ("resnet18", (32, 16), 16, 2))
    monkeypatch.setattr(doctor, "packaged_recipes", lambda: ["projects/swift/quick.yaml"])


def test_it_prints_the_versions_the_checks_and_what_fits(cli, monkeypatch):
    pretend_to_capture(monkeypatch, [])
    printed = cli("doctor", "--device", "cpu").out
    for words in ("torch 2.", "otla (", "CUDA graph passed", "folded network passed", "images a second", "fits"):
        assert words in printed


def test_a_failed_check_is_named_and_sets_the_status(cli, monkeypatch):
    class Broken(RecordedGraph):
        def __call__(self, inputs):
            return -super().__call__(inputs)

    pretend_to_capture(monkeypatch, [], Broken)
    printed = cli("doctor", "--device", "cpu", "--memory", "1", status=2).out
    assert "CUDA graph failed its check" in printed and "does not fit" in printed


def test_a_memory_that_is_no_size_is_refused(cli):
    assert "positive number" in cli("doctor", "--memory", "0", status=2).err
