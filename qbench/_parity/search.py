"""Looking for the smallest case that a kernel gets wrong."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from qbench._arrays import as_numpy
from qbench._parity import samples, strategies
from qbench._parity.calling import Multiply, input_converter
from qbench._parity.closeness import assert_matmul_close, describe
from qbench.tensor import QTensor
from qbench_kernels.formats.format import Format

Kernel = Callable[[QTensor], Multiply]

_CORNERS = ((3, 1, 0), (3, 1, 2), (257, 2, 131))  # rows, blocks and tokens
_MOST_COLUMNS_READ = 1024  # one at a time, which takes a square of activations


class Counterexample(AssertionError):
    """A case that a kernel gets wrong. `w` and `x` are there to run it again."""

    w: QTensor
    x: np.ndarray


@dataclass(frozen=True)
class Search:
    kernel: Kernel
    precision: str
    device: Any

    def counterexample(self, fmt: Format, examples: int) -> Counterexample | None:
        failures: list[Counterexample] = []
        in_float16 = self._answers_in_float16(fmt)

        @hypothesis.seed(fmt.type_id)
        @hypothesis.settings(
            max_examples=examples,
            deadline=None,
            database=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.data())
        def holds(data: st.DataObject) -> None:
            w = data.draw(strategies.weights([fmt], in_float16=in_float16))
            x = data.draw(strategies.activations(w.value, self.precision, in_float16=in_float16))
            if failure := self._failure(w.value, x.value, w.traits + x.traits):
                failures.append(failure)
                raise AssertionError

        try:
            holds()
        except Flaky:
            failures[-1].args = (f"{failures[-1]}\nThe kernel does not fail every time on the same case.",)
        except AssertionError:
            self._look_for_a_misread_weight(failures[-1])
        return failures[-1] if failures else None

    def at_the_corners(self, fmt: Format) -> Counterexample | None:
        """Shapes that a search seldom draws, each as a second call, in which stale buffers show."""
        random = np.random.default_rng(0)
        for rows, blocks, batch in _CORNERS:
            cols = blocks * fmt.block_size
            w = samples.weights(
                fmt, rows, cols, random, scales="ordinary scales", negative=False, extreme=False
            )
            x = samples.exact_activations(batch, cols)
            if failure := self._failure(w, x, ["an earlier call with -x"], earlier=-x):
                return failure
        return None

    def _failure(
        self, w: QTensor, x: np.ndarray, traits: list[str], earlier: np.ndarray | None = None
    ) -> Counterexample | None:
        given, placed, cause = x.copy(), w.to(self.device), None
        try:
            y, argument = self._product(placed, x, earlier)
        except Exception as error:
            cause = error
            problem = f"{describe(w, x, self.precision)}: the kernel raised {type(error).__name__}: {error}"
        else:
            try:
                assert_matmul_close(y, given, w, self.precision)
            except AssertionError as error:
                problem = str(error)
            else:
                if np.array_equal(as_numpy(argument), given):
                    return None
                problem = f"{describe(w, x, self.precision)}: the kernel wrote to x"
        failure = Counterexample(f"{problem}\nThis case has {', '.join(traits)}.")
        x[...] = given
        failure.w, failure.x, failure.__cause__ = placed, x, cause
        return failure

    def _product(self, w: QTensor, x: np.ndarray, earlier: np.ndarray | None = None) -> tuple[Any, Any]:
        """The result, and x as the kernel got it."""
        multiply = self.kernel(w)
        converted = input_converter(multiply, w)
        if earlier is not None:
            multiply(converted(earlier))
        argument = converted(x)
        return multiply(argument), argument

    def _answers_in_float16(self, fmt: Format) -> bool:
        """Such a kernel gets only weights and activations that float16 can hold."""
        random, cols = np.random.default_rng(0), fmt.block_size
        w = samples.weights(fmt, 1, cols, random, scales="ordinary scales", negative=False, extreme=False)
        w = w.to(self.device)
        try:
            y, _ = self._product(w, samples.exact_activations(1, cols))
        except Exception:
            return False  # the search starts with this shape, and reports it
        return str(getattr(y, "dtype", "")).removeprefix("torch.") == "float16"

    def _look_for_a_misread_weight(self, failure: Counterexample) -> None:
        """A wrong sum does not say which of its terms is wrong."""
        cols = failure.w.shape[1]
        if np.count_nonzero(failure.x) > 1 and not failure.__cause__ and cols <= _MOST_COLUMNS_READ:
            found = self._failure(failure.w, samples.each_column(cols), [])
            if found and (misread := re.search(r"W\[.*", str(found))):
                failure.args = (f"{failure}\nGiven one column at a time, it misreads {misread[0]}.",)
