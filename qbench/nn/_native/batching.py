"""transformers' continuous batching, on the engine's scheduler.

`generate_batch`, `continuous_batching_context_manager` and `transformers serve` all talk to one manager.
Ours keeps that manager's queues and its interface, and replaces what its thread does.
"""

from __future__ import annotations

import queue
import sys
import types
from typing import Any

import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager

from qbench._decoding.batch import Batch
from qbench._decoding.drafts import Drafter
from qbench.nn import _private
from qbench.nn._native.batch_request import OWN_SETTINGS, BatchRequest
from qbench.nn._native.forward import NativeForward
from qbench.nn._native.step import Step

_MOST_STARTED = 64  # requests; the scheduler looks at each in every step, so the rest stay in the queue
_IDLE_SECONDS = 0.1


class NativeManager(ContinuousBatchingManager):
    def __init__(self, forward: NativeForward, step: Step, generation_config: Any, config: Any) -> None:
        # It would refuse recurrent layers, and warn of dropping logits processors that requests here do get.
        super().__init__(_private.BlankModel(), GenerationConfig(), config or ContinuousBatchingConfig())
        self.model = forward.model
        self.generation_config = generation_config or forward.model.generation_config
        self.num_return_sequences = self.generation_config.num_return_sequences or 1
        self.logit_processor.supported_keys = OWN_SETTINGS
        seed = self.continuous_batching_config.seed
        self._seeds = torch.default_generator if seed is None else torch.Generator().manual_seed(seed)
        self._forward, self._batch = forward, _batch_on(step)
        self._requests: list[BatchRequest] = []

    def switch_to_cb_friendly_attn(self, *_: Any) -> None:
        """The step has its own attention."""

    def warmup(self) -> None:
        """It only provides what the server and `pause` ask of transformers' own `batch_processor`."""
        graph = self._batch.runner.graph
        cache = types.SimpleNamespace(
            max_single_request_tokens=graph.context,
            can_hold_request=graph.context.__ge__,
            compute_free_capacity=lambda: 1 - self._batch.budget.used / max(1, self._batch.budget.limit()),
            release_memory=self._release_memory,
        )
        scheduler = types.SimpleNamespace(
            active_requests=self._requests, waiting_requests=self.input_queue.queue
        )
        self.batch_processor, self.warmed_up = types.SimpleNamespace(cache=cache, scheduler=scheduler), True

    def start(self) -> None:
        self.warmup()
        super().start()

    def add_request(self, input_ids: list[int], *args: Any, **kwargs: Any) -> str | None:
        """Its seed is drawn now, in the caller's thread, so that other requests cannot change its answer."""
        seed = int(torch.randint(2**62, (), generator=self._seeds, device="cpu"))
        return super().add_request(input_ids, *args, **{"seed": seed} | kwargs)

    def add_requests(self, inputs: list[list[int]], *args: Any, **kwargs: Any) -> list[str]:
        """In their order. The scheduler finds shared prefixes by itself."""
        names = ("max_new_tokens", "streaming", "record_timestamps")
        options = dict(zip(names, args, strict=False)) | kwargs
        return [name for ids in inputs if (name := self.add_request(ids, **options))]

    def stop(self, *args: Any, **kwargs: Any) -> None:
        """After Ctrl-C, it does not first finish all requests."""
        if isinstance(sys.exception(), KeyboardInterrupt):
            self.background_thread_status.request_stop(self.background_thread_status.HARD_STOP, 0)
        super().stop(*args, **kwargs)

    def _run_generation_loop(self, use_inference_mode: bool) -> None:
        status = self.background_thread_status
        try:
            with torch.no_grad():
                while status.local_status < status.HARD_STOP and self._take_turn():
                    pass
            self._fail_all(RuntimeError("the manager was stopped"))
        except Exception as error:
            self._fail_all(error)
            status.record_fatal_error(error)  # only now, since callers then stop waiting for results
        finally:
            self._batch.rest()
            status.mark_as_stopped()

    def _fail_all(self, error: Exception) -> None:
        while self._requests:
            self._requests.pop().fail(error)
        while not self.input_queue.empty():
            self.output_router.fail_and_deliver(self.input_queue.get(), error)

    def _take_turn(self) -> bool:
        """False once there is nothing left to wait for."""
        status = self.background_thread_status
        is_ending = status.local_status == status.FLUSH_AND_STOP
        if status.is_pause_requested():
            status.pause_and_wait()
            self._start_afresh(self._current_step())  # a pause is for changing the model
        self._cancel()
        self._admit()
        if not self._requests:
            if is_ending:
                return False
            self._batch.rest()
            _private.wait_for_requests(self, _IDLE_SECONDS)
            return True
        self._batch.step([each.call for each in self._requests])
        for request in [each for each in self._requests if each.call.is_over]:
            self._drop(request).conclude()
        return True

    def _admit(self) -> None:
        if not self._requests and not self.input_queue.empty():
            step = self._current_step()
            if step is not self._batch.runner or step.adapter.factors:  # which may have been trained since
                self._start_afresh(step)
        while len(self._requests) < _MOST_STARTED and not self.input_queue.empty():
            state = self.input_queue.get()
            forks = [state.fork(f"{state.request_id}__child#{n}") for n in range(state.num_children)]
            for number, each in enumerate([state, *forks]):
                try:
                    self._requests.append(BatchRequest(self, self._batch.runner, each, number))
                except (TypeError, ValueError, OverflowError) as error:
                    self.output_router.fail_and_deliver(each, error)

    def _cancel(self) -> None:
        while not self.cancel_queue.empty():
            name = self.cancel_queue.get()
            for request in list(self._requests):
                if name in (request.name, request.name.partition("__child#")[0]):
                    self._drop(request)
            _remove(self.input_queue, name)

    def _drop(self, request: BatchRequest) -> BatchRequest:
        for answer in request.call.started.values():
            self._batch.release(answer)
        self._requests.remove(request)
        return request

    def _current_step(self) -> Step:
        if (step := self._forward.step_for_ids()) is None:
            raise ValueError("the model has changed, and can no longer take qbench's native step")
        return step

    def _start_afresh(self, step: Any) -> None:
        """Forget all that has been read. Running requests keep their tokens, and read them again."""
        old, self._batch = self._batch, _batch_on(step)
        for request in self._requests:
            for answer in request.call.started.values():
                answer.pause(step.cache.empty)
        old.rest()

    def _release_memory(self) -> int:
        used = self._batch.budget.used
        self._start_afresh(self._batch.runner)
        self._batch.rest()
        return used - self._batch.budget.used


def _batch_on(step: Step) -> Batch:
    # Float sums depend on the size of a step, so there the clock must not choose it.
    return Batch(step, Drafter(step, None, is_timed=step.precision == "int8"), ())


def _remove(waiting: queue.Queue[Any], name: str) -> None:
    with waiting.not_full:
        for at in reversed(range(len(waiting.queue))):
            if waiting.queue[at].request_id == name:
                del waiting.queue[at]
                waiting.not_full.notify()
