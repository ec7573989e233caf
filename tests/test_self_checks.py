"""Each fast path's failure, injected on a CPU, and what a run says of a GPU that it cannot use."""

import gc
import sysconfig
import weakref

import pytest
import torch

from recorded_graph import RecordedGraph, pretend_to_capture
from reidkit import UsageError
from reidkit.training import compiling, graphs, loop
from reidkit.training.proving import Proven, Snapshot
from reidkit.utils import gpus
from reidkit_otla.method import OTLA
from support import combination, same_weights, timeless

RECIPE = [*combination("dbscan", "otla"), "train.epochs=2", "train.evaluate_every=0"]


class Crashing(RecordedGraph):
    def __init__(self, function, inputs):
        function(inputs)
        raise RuntimeError("operation not permitted when stream is capturing\nand many more lines")


class Stale(RecordedGraph):
    """It goes on reading the batch that it was built from."""

    def __call__(self, inputs):
        return super().__call__(self.recording.inputs)


class Idle(RecordedGraph):
    """Its losses are right, and its optimiser does nothing."""

    def __init__(self, function, inputs):
        super().__init__(function, inputs)
        self.recording.calls = [each for each in self.recording.calls if "adam" not in str(each.kernel)]


def failures(caplog):
    return [each.getMessage() for each in caplog.records if "failed its check" in each.getMessage()]


def assert_unharmed(train, run, monkeypatch):
    monkeypatch.undo()
    plain = train(*RECIPE, name="plain")
    assert same_weights(run, plain) and timeless(run) == timeless(plain)


@pytest.mark.parametrize(
    ("graph", "count", "cause"), [(Crashing, 3, "stream is capturing."), (Stale, 3, ""), (Idle, 2, "off by 100%")]
)
def test_a_graph_that_fails_is_left_out_with_one_line(train, monkeypatch, caplog, graph, count, cause):
    pretend_to_capture(monkeypatch, [], graph)
    run = train(*RECIPE)
    assert [cause in each and "\n" not in each for each in failures(caplog)] == [True] * count
    assert_unharmed(train, run, monkeypatch)


def crash(output):
    raise RuntimeError("Python.h: No such file or directory")


def wrong_losses(output):
    return output._replace(losses={name: 1.2 * loss for name, loss in output.losses.items()})


def wrong_gradients(output):
    return output._replace(losses={name: 2 * loss.detach() - loss for name, loss in output.losses.items()})


def not_a_number(output):
    return output._replace(losses={name: loss * torch.nan for name, loss in output.losses.items()})


@pytest.mark.parametrize("fault", [crash, wrong_losses, wrong_gradients, not_a_number])
def test_a_compiled_step_that_fails_is_left_out_and_the_eager_one_is_captured(train, monkeypatch, caplog, fault):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: lambda batch: fault(forward(batch)))
    pretend_to_capture(monkeypatch, built := [])
    run = train(*RECIPE, "train.compile=true")
    assert [each.startswith("The compiled step") for each in failures(caplog)] == [True, True] and len(built) == 3
    assert_unharmed(train, run, monkeypatch)


def test_a_graph_gives_back_its_memory_between_epochs_on_a_small_card(train, monkeypatch):
    pretend_to_capture(monkeypatch, built := [])
    monkeypatch.setattr(loop, "is_short_of_room", lambda device: True)
    run = train(*RECIPE)
    assert len(built) == 5  # One for each epoch of the two stages, and OTLA's scoring pass.
    assert_unharmed(train, run, monkeypatch)


def test_a_buffer_that_a_step_replaces_is_noticed_and_put_back():
    module = torch.nn.Module()
    module.total = torch.nn.Buffer(torch.zeros(2))

    def step(values):
        module.total = module.total + values
        return values.sum()

    proven = Proven("It", step, lambda inputs: RecordedGraph(step, inputs), lambda: Snapshot(module))
    for value in (1.0, 2.0, 3.0):
        proven(torch.full((2,), value))
    assert proven.failed and module.total.tolist() == [6, 6]


def test_a_gradient_that_is_only_rounding_is_no_mismatch():
    """On a GPU, the compiled step leaves such a one on the bias before OTLA's last batch norm."""
    module = torch.nn.ParameterList(torch.zeros(2) for _ in range(20))

    def step(values, residue=0.0):
        module[0].data += residue
        for weight in module[1:]:
            weight.data += values
        return values.sum()

    proven = Proven("It", step, lambda _: lambda values: step(values, 1e-4), lambda: Snapshot(module), wait=0)
    proven(torch.ones(2))
    assert proven.fast is not None


def test_a_stage_that_nearly_fills_the_memory_is_not_captured(train, monkeypatch):
    pretend_to_capture(monkeypatch, built := [])
    train(*RECIPE, "memory=1.2", name="tight")
    assert not built
    train(*RECIPE, "memory=2")
    assert len(built) == 3


def test_a_method_that_keeps_a_graph_is_freed_without_garbage_collection(train, monkeypatch):
    methods, original = [], OTLA.plan
    monkeypatch.setattr(OTLA, "plan", lambda self, *rest: methods.append(weakref.ref(self)) or original(self, *rest))
    monkeypatch.setattr(loop, "can_capture", lambda device: True)
    monkeypatch.setattr(loop, "CudaGraph", lambda function, inputs: function)
    monkeypatch.setattr(loop.Loop, "_making_room", lambda self, rounds, run: rounds)
    train(*RECIPE, name="first")  # Modules that are imported on first use hold on to the frames of that moment.
    with graphs.garbage_kept():
        train(*RECIPE)
        assert not gc.isenabled() and methods[-1]() is None
    assert gc.isenabled()


@pytest.fixture
def cards(monkeypatch):
    """Pretends that there are GPUs of these capabilities, under torch's default build."""

    def plug(*capabilities, available=True):
        answers = {
            "is_available": lambda: available,
            "device_count": lambda: len(capabilities),
            "current_device": lambda: 0,
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
            "get_device_capability": lambda device: capabilities[getattr(device, "index", device) or 0],
            "get_device_name": lambda device: "Tesla V100",
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)

    gpus._warn_once.cache_clear()
    return plug


def test_a_card_without_kernels_is_passed_over_with_its_cause_and_cure(cards, caplog):
    cards((7, 0))
    assert {gpus.select_device("auto").type for _ in range(2)} == {"cpu"}
    assert len(caplog.records) == 1 and "no kernels for the Tesla V100" in caplog.text and "CUDA 12.6" in caplog.text
    for name in ("cuda", "cuda:0"):
        with pytest.raises(UsageError, match="no kernels"):
            gpus.select_device(name)
    cards((6, 1), (8, 9))
    assert gpus.select_device("auto") == torch.device("cuda:1")


def test_an_old_driver_is_named(cards, monkeypatch, caplog):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    cards((8, 6), available=False)
    monkeypatch.setattr(torch.cuda, "init", init)
    assert gpus.select_device("auto").type == "cpu" and "too old (found version 11040). Update" in caplog.text


def test_a_machine_with_no_gpu_hears_nothing(cards, caplog):
    cards(available=False)
    assert gpus.select_device("auto").type == "cpu" and not caplog.records


def test_missing_headers_are_named_and_the_step_is_not_compiled(cards, monkeypatch, caplog, tmp_path):
    cards((9, 0))
    monkeypatch.setattr(compiling.importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(compiling.shutil, "which", lambda name: name)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: tmp_path)
    assert not compiling.worth_compiling(torch.device("cuda"), 10**6) and "Python.h is missing" in caplog.text
    (tmp_path / "Python.h").touch()
    assert compiling.worth_compiling(torch.device("cuda"), 10**6)
