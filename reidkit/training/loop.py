"""The one training loop."""

import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from reidkit.errors import UsageError
from reidkit.optim import Optimizer, ScheduledOptimizer
from reidkit.optim.groups import frozen
from reidkit.training.checkpoint import Checkpoint, Position
from reidkit.training.compiling import worth_compiling
from reidkit.training.estimate import Estimate
from reidkit.training.graphs import CudaGraph, can_capture, is_short_of_room
from reidkit.training.method import Batch, Method, Plan
from reidkit.training.proving import Function, Proven, Snapshot
from reidkit.training.state import State
from reidkit.training.step import Step
from reidkit.utils.allocator import reusing_memory
from reidkit.utils.device import Runtime
from reidkit.utils.distributed import current_world
from reidkit.utils.progress import progress

CHECK_EVERY = 50
"""Steps between looks at the losses. Each look makes the host wait for the device."""


class Observer(Protocol):
    """Whatever watches a stage. It may know true identities, so nothing flows from it back into training."""

    def checkpoint(self, stage: str) -> Checkpoint: ...
    def inspect(self, method: Method, epoch: int | None) -> dict[str, Any]: ...
    def record(self, stage: str, position: Position, *, announce: bool) -> None: ...


@dataclass(frozen=True)
class Loop:
    runtime: Runtime
    observer: Observer
    seed: int = 0
    compile: Literal["auto"] | bool = "auto"
    cuda_graph: bool = True
    later_steps: int = 0
    """Those of the run's later stages, for the estimate of its time."""

    def fit(self, stage: str, method: Method, optimizer: Optimizer, epochs: int, steps: int) -> None:
        """Train `method`, from the stage's checkpoint if there is one."""
        method.to(self.runtime.device).train()
        with frozen(method, optimizer):
            self._fit(stage, method, ScheduledOptimizer(optimizer, method, self.runtime.device, epochs), epochs, steps)

    def _fit(self, stage: str, method: Method, optimizer: ScheduledOptimizer, epochs: int, steps: int) -> None:
        state, checkpoint = State(method, optimizer), self.observer.checkpoint(stage)
        state.make_room(checkpoint.path, self.runtime.device)
        began = time.perf_counter()
        if position := checkpoint.restore(state.tensors()):
            # So that the next epoch's labels are compared with these, as in an unbroken run.
            self.observer.inspect(method, None)
            self.observer.record(stage, position, announce=False)
        else:
            position = Position()
            self.runtime.reseed(self.seed, stage, "start")
            method.start()
            current_world().broadcast_(state.tensors().values())
        if position.epochs > epochs:
            raise UsageError(f"The stage '{stage}' has already trained for {position.epochs} epochs, not {epochs}.")
        if position.finished and position.epochs < epochs:
            began -= position.log[-1].get("seconds", 0)  # The entry goes, and the time that it took still counts.
            position = Position(position.epochs, log=position.log[:-1])

        def complete(entry: dict[str, Any]) -> None:
            """An entry's time runs from the one before, so the first includes `start` and the last `finish`."""
            nonlocal began
            position.log.append(entry | {"seconds": time.perf_counter() - began})
            checkpoint.save(state.tensors(), position)
            self.observer.record(stage, position, announce=True)
            began = time.perf_counter()

        step, run = None, None
        estimate = Estimate(stage, epochs - position.epochs, steps, self.later_steps)
        with progress(stage, epochs * steps, position.epochs * steps) as advance:
            for epoch in range(position.epochs, epochs):
                estimate.begin_epoch()
                rounds = _agreed(method, method.rounds(epoch, steps, self.runtime.reseed(self.seed, stage, epoch)))
                first = next(rounds)
                estimate.planned()
                optimizer.begin_epoch(epoch, afresh=method.restarts_optimizer)
                if step is None or run is None:
                    images = (epochs - epoch) * steps * sum(draw.indices.shape[1] for draw in first.values())
                    run = self._fastest(step := Step(method, optimizer), images)
                with reusing_memory(self.runtime.device):
                    where = f"stage '{stage}', epoch {epoch}"
                    rounds = self._making_room(chain([first], rounds), run)
                    means = _run_epoch(rounds, step, estimate.timing(run), advance, where)
                if not torch.stack([value.isfinite().all() for value in method.parameters()]).all():
                    raise _diverged("A weight", f"the end of stage '{stage}', epoch {epoch}")
                rate = optimizer.options.rate(epoch, epochs)
                entry = {"epoch": epoch, "lr": rate, **means, **self.observer.inspect(method, epoch)}
                position.epochs = epoch + 1
                complete(entry)

        if not position.finished:
            self.runtime.reseed(self.seed, stage, "finish")
            method.finish()
            current_world().broadcast_(state.tensors().values())
            position.finished = True
            complete(self.observer.inspect(method, None))
        # What follows must not depend on whether this stage was trained or restored.
        self.runtime.reseed(self.seed, stage, "after")

    def replayable(self, function: Function) -> Function:
        """Return a module's bound method as a proven CUDA graph, if there is a GPU. The module may keep the result."""
        # In a reference cycle, the graph's memory would last until some later garbage collection.
        bound: Any = weakref.WeakMethod(function)
        return self._captured("scoring pass", lambda inputs: bound()(inputs), lambda: Snapshot(bound().__self__))

    def _fastest(self, step: Step, images: int) -> Function:
        run: Function = step
        snapshot = partial(Snapshot, step.method, step.optimizer)
        if self._compiles(images):
            compiled = Step(step.method, step.optimizer, compiled=True)
            # Fused kernels skip the roundings between the operations that they fuse.
            rounding = torch.finfo(torch.bfloat16 if self.runtime.bf16 else torch.float16).eps
            run = Proven("The compiled step", step, lambda _: compiled, snapshot, rounding, wait=0)
        return self._captured("step", run, snapshot)

    def _captured(self, what: str, function: Function, snapshot: Callable[[], Snapshot]) -> Function:
        if not (self.cuda_graph and current_world().size == 1 and can_capture(self.runtime.device)):
            return function
        return Proven(f"The {what}'s CUDA graph", function, partial(CudaGraph, function), snapshot)

    def _making_room(self, rounds: Iterable[Plan], run: Function) -> Iterator[Plan]:
        """Embedding follows each round, and cannot use what a graph's private pool holds."""
        for plan in rounds:
            yield plan
            if isinstance(run, Proven) and isinstance(run.fast, CudaGraph) and is_short_of_room(self.runtime.device):
                run.release()

    def _compiles(self, images: int) -> bool:
        if self.compile != "auto":
            return self.compile
        return current_world().size == 1 and worth_compiling(self.runtime.device, images)


def _agreed(method: Method, rounds: Iterator[Plan]) -> Iterator[Plan]:
    """The rounds, with every process on the main process's labels, memories and batches before and after each."""
    world = current_world()
    for plan in rounds:
        world.broadcast_(method.state_dict().values())
        world.broadcast_(each for draw in plan.values() for each in (draw.indices, draw.labels))
        yield plan
        world.broadcast_(method.state_dict().values())


def _run_epoch(
    rounds: Iterable[Plan], step: Step, run: Callable[[Batch], Tensor], advance: Callable[[int], None], where: str
) -> dict[str, float]:
    """The epoch's mean of each value that the step returns."""
    values: list[Tensor] = []

    def check() -> Tensor:
        table = torch.stack(values).cpu()
        for index, term in (~table.isfinite()).nonzero()[:1].tolist():
            raise _diverged(step.names[term], f"{where}, step {index}")
        return table

    for plan in rounds:
        for parts in zip(*(draw.parts() for draw in plan.values()), strict=True):
            batch = dict(zip(plan, parts, strict=True))
            values.append(run(batch))
            step.method.after_step(batch)
            advance(1)
            if len(values) % CHECK_EVERY == 0:
                check()
    return dict(zip(step.names, check().mean(dim=0).tolist(), strict=True))


def _diverged(what: str, where: str) -> UsageError:
    return UsageError(
        f"{what} became NaN or infinite at {where}. Any earlier epoch's checkpoint is kept. "
        "Lower the stage's optimizer.lr."
    )
