"""A stand-in for a CUDA graph, which replays on a CPU the kernels that it has recorded."""

from reidkit.training import loop
from reidkit.training.recording import Recording


class RecordedGraph:
    def __init__(self, function, inputs):
        self.recording, self.calls = Recording(function, inputs), 0

    def __call__(self, inputs):
        self.calls += 1
        return self.recording.replay(inputs)


def pretend_to_capture(monkeypatch, built, graph=RecordedGraph):
    """Runs now capture their steps as this kind of graph, each of which is added to the list."""

    class Listed(graph):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            built.append(self)

    monkeypatch.setattr(loop, "can_capture", lambda device: True)
    monkeypatch.setattr(loop, "CudaGraph", Listed)
