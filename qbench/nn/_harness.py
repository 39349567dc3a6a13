"""lm_eval_model, which imports lm-eval only when it is called."""

from __future__ import annotations

from typing import Any


def lm_eval_model(model: Any, tokenizer: Any, *, batch_size: int | str = 16, **options: Any) -> Any:
    """lm-eval's `HFLM` for a packed model, which scores in ragged steps and reads a shared context once.

    `batch_size` is for the tasks that generate. The other options are `HFLM`'s too.
    """
    from qbench.nn._native.harness import RaggedLM

    return RaggedLM(model, tokenizer=tokenizer, batch_size=batch_size, **options)
