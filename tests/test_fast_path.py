"""What compiling and graph capture ask of a step, checked on a CPU, and the real thing where there is a GPU."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from recorded_graph import pretend_to_capture
from reidkit.training import graphs
from reidkit.training.compiling import worth_compiling
from support import CLUSTERING, PAIRS, SOURCE, assert_near, combination, log, same_weights, weights

RECIPES = {"+".join(pair): combination(*pair) for pair in PAIRS} | {"adapted": [*combination("spcl", "otla"), *SOURCE]}
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
LONGER = ["labeler.epochs=3", "labeler.steps=4", "train.steps=4", "labeler.optimizer.lr=0.01"]


def cluster_counts(run):
    return {entry["visible/clusters"] for entry in log(run) if {"epoch", "visible/clusters"} <= entry.keys()}


@each_recipe
def test_each_stage_traces_once_as_one_graph_whatever_the_cluster_count(train, monkeypatch, caplog, recipe):
    compile_, counters = torch.compile, []

    def counted(function, options, **others):
        counters.append(CompileCounterWithBackend("aot_eager"))
        return compile_(function, **others, backend=counters[-1], fullgraph=True)

    monkeypatch.setattr(torch, "compile", counted)
    run = train(*RECIPES[recipe], *LONGER, "train.compile=true")
    assert_near(log(run)[0]["loss"], log(train(*RECIPES[recipe], *LONGER, name="eager"))[0]["loss"], 1e-3)
    assert len(cluster_counts(run)) > 1
    assert [counter.frame_count for counter in counters] == [1] * len(counters) and len(counters) >= 2
    assert "failed its check" not in caplog.text


@each_recipe
def test_a_step_recorded_once_trains_like_the_eager_one_across_epochs(train, monkeypatch, recipe):
    options = [*RECIPES[recipe], *LONGER]
    eager, recordings = train(*options, name="eager"), []
    pretend_to_capture(monkeypatch, recordings)
    replayed = train(*options, name="replayed")
    assert len(cluster_counts(eager)) > 1
    assert len(recordings) >= 2 and min(recording.calls for recording in recordings) >= 11
    assert [entry.get("loss") for entry in log(replayed)] == [entry.get("loss") for entry in log(eager)]
    assert same_weights(eager, replayed)


def test_short_runs_and_cpu_runs_do_not_wait_for_a_compiler(train, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *args, **options: pytest.fail("compiled"))
    train(*CLUSTERING)
    assert not worth_compiling(torch.device("cpu"), 10**9)
    assert not worth_compiling(torch.device("cuda"), 100_000)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@needs_gpu
@pytest.mark.filterwarnings("error:.*capturable=True")
@pytest.mark.parametrize("compiled", [False, True])
@each_recipe
def test_the_captured_step_agrees_with_the_eager_one_on_a_gpu(train, monkeypatch, caplog, recipe, compiled):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    # A low rate keeps rounding from changing the labels.
    options = [*RECIPES[recipe], *LONGER, "device=cuda", "labeler.optimizer.lr=1e-4"]
    eager = train(*options, "train.cuda_graph=false", name="eager")
    captured = train(*options, f"train.compile={compiled}", name="captured")
    assert_near(*([entry.get("loss", 0) for entry in log(run)] for run in (captured, eager)), 0.02)
    torch.testing.assert_close(weights(captured), weights(eager), atol=5e-3, rtol=1e-2)
    assert "failed its check" not in caplog.text


@needs_gpu
def test_a_captured_function_runs_once_per_call():
    total = torch.zeros(2, device="cuda")
    add = graphs.CudaGraph(lambda inputs: total.add_(inputs["x"]).sum(), {"x": torch.zeros_like(total)})
    sums = [add({"x": torch.full((2,), float(n), device="cuda")}) for n in range(8)]
    assert [float(each) for each in sums] == [n * (n + 1) for n in range(8)]


@needs_gpu
def test_a_function_that_waits_for_the_device_is_refused_and_the_gpu_still_works():
    with pytest.raises(RuntimeError, match="synchroniz"):
        graphs.CudaGraph(lambda values: values * values.sum().item(), torch.ones(2, device="cuda"))
    assert torch.rand(2, device="cuda").isfinite().all()
