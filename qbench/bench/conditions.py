"""The conditions that a case is timed under: backward, with cold caches, or by several callers at once."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from qbench import _arrays
from qbench._measure import comparison, machine, timing
from qbench.bench.definition import Case, Skip


def call(case: Case) -> Any:
    """One untimed pass through all of a case's steps."""
    result = case.execute(case.prepare()) if case.prepare else case.execute()
    if case.sync:
        case.sync()
    return result


def synced(case: Case, device: str) -> Case:
    """A GPU runs behind its caller, so without waiting only the launch would be timed."""
    if case.sync or not device.startswith("cuda"):
        return case
    import torch

    return dataclasses.replace(case, sync=functools.partial(torch.cuda.synchronize, device))


def backward(case: Case, leaves: dict[int, Any]) -> Case:
    """The gradient of `case` alone. `leaves` gathers the inputs, in one order for all implementations."""
    import torch

    with torch.enable_grad():
        result = call(case)
    if case.output:
        case.output(result)  # it may refuse the result
    outputs = [part for _, part in comparison.parts(result) if _arrays.is_torch(part) and part.requires_grad]
    if not outputs:
        raise ValueError("nothing in the result requires a gradient, so there is no backward pass to time")
    own = _leaves(outputs)
    if not leaves:
        leaves.update(own)
    paired = _counterparts(leaves, own)
    inputs = paired or list(own.values())
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return Case(
        functools.partial(
            torch.autograd.grad, outputs, inputs, upstream, retain_graph=True, allow_unused=True
        ),
        sync=case.sync,
        # Gradients of different tensors cannot be paired, and then the forward results stand in.
        output=None if paired else lambda _: None,
        tolerance=case.tolerance,
    )


def _counterparts(first: dict[int, Any], own: dict[int, Any]) -> list[Any]:
    """For each input of the first implementation, the same tensor or its only copy; else empty."""

    def counterpart(key: int, leaf: Any) -> int | None:
        copies = (
            other
            for other, each in own.items()
            if (each.device, each.dtype) == (leaf.device, leaf.dtype) and each.equal(leaf)
        )
        found = [key] if key in own else list(copies)
        return found[0] if len(found) == 1 else None

    keys = [counterpart(*each) for each in first.items()]
    return [own[key] for key in keys if key] if len(keys) == len(own) and set(keys) == set(own) else []


def _leaves(outputs: Sequence[Any]) -> dict[int, Any]:
    found = {id(output): output for output in outputs if output.grad_fn is None}
    pending, seen = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found[id(node.variable)] = node.variable
            pending += [following for following, _ in node.next_functions]
    return found


def cache_flusher(device: str) -> Callable[[], object]:
    """A function that pushes everything else out of the device's caches."""
    sweep: Callable[[], object]
    settle: Callable[[], object]
    if device.startswith("cuda"):
        import torch

        from qbench._measure import cuda_clock

        sweep = torch.empty(cuda_clock.cold_bytes(device), dtype=torch.uint8, device=device).zero_
        settle = functools.partial(torch.cuda.synchronize, device)
    else:
        from qbench_kernels.cpu import peaks

        # Read by all threads, since each core has caches of its own.
        data = peaks.readable(machine.cold_bytes())
        sweep, settle = peaks.read_probes(data, len(data))[0].run, timing.wait_for_idle_threads
    return lambda: (sweep(), settle())


def sampler(case: Case, flush: Callable[[], object] | None, clock: timing.Clock) -> timing.Sampler:
    execute, sync = case.execute, case.sync

    def execute_and_sync(*arguments: Any) -> None:
        execute(*arguments)
        sync()  # type: ignore[misc]

    def prepare() -> tuple[Any, ...]:
        arguments = (case.prepare(),) if case.prepare else ()
        if sync and case.prepare:
            sync()
        if flush:
            flush()
        return arguments

    run = execute_and_sync if sync else execute
    return timing.sampler(run, prepare=prepare if flush or case.prepare else None, clock=clock)


def graph_sampler(case: Case, device: str, turns: int) -> timing.Sampler:
    from qbench._measure import cuda_clock

    if case.prepare:
        raise Skip("a CUDA graph has no room for a prepare step")
    return cuda_clock.sampler(case.execute, device, turns=turns)


@contextlib.contextmanager
def together(samplers: Sequence[timing.Sampler], clock: timing.Clock) -> Iterator[timing.Sampler]:
    """Each sampler on a thread of its own, all started at once. A sample lasts until the last has done."""
    start = threading.Barrier(len(samplers))
    orders: list[queue.SimpleQueue[int | None]] = [queue.SimpleQueue() for _ in samplers]
    replies: queue.SimpleQueue[tuple[float, float] | BaseException] = queue.SimpleQueue()

    def serve(each: timing.Sampler, inbox: queue.SimpleQueue[int | None]) -> None:
        for calls in iter(inbox.get, None):
            try:
                start.wait()
                began = clock()
                replies.put((began, began + each.seconds(calls)))
            except BaseException as error:
                replies.put(error)

    def seconds(calls: int) -> float:
        for inbox in orders:
            inbox.put(calls)
        spans = []
        for reply in [replies.get() for _ in orders]:
            if isinstance(reply, BaseException):
                raise reply
            spans.append(reply)
        # From the first start, or callers that the GIL runs one after another would seem not to wait.
        return max(end for _, end in spans) - min(began for began, _ in spans)

    try:
        for pair in zip(samplers, orders, strict=True):
            threading.Thread(target=serve, args=pair, daemon=True).start()
        yield timing.Sampler(seconds)
    finally:
        start.abort()
        for inbox in orders:
            inbox.put(None)
