"""Who takes part in the qmatmul suite on a GPU: our kernels, torch's int4 kernel and dense float16."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import cast

import numpy as np
import torch

import qbench
from qbench import tune
from qbench._backends.cuda import CudaStorage
from qbench._torch.private import int4_functions
from qbench.bench.lineup import Kept
from qbench.peers import blocks
from qbench.peers.interface import Call, Layout, Unavailable, Weights
from qbench.suites.qmatmul_spec import Contender, MatmulSpec

_OUR_NMSE = 1e-5

Multiply = Callable[[torch.Tensor], torch.Tensor]


def contenders(spec: MatmulSpec) -> list[Contender]:
    return [
        Contender("qbench cuda", "ours", functools.partial(_ours, spec), bound=_OUR_NMSE),
        Contender("torch int4 cuda", "peer", functools.partial(_int4, spec)),
        Contender("torch float16 cuda", "dense", functools.partial(_dense, spec)),
    ]


def _storage(spec: MatmulSpec, weights: Weights, kept: Kept) -> CudaStorage:
    """This suite measures that backend, and copies its matrices."""
    return cast(CudaStorage, kept("on the GPU", lambda _: weights.tensor().to(spec.device))._storage)


def _layout(copies: list[Multiply], nbytes: int, device: torch.device, dtype: torch.dtype) -> Layout:
    def bind(x: np.ndarray) -> Call:
        own, turns = torch.from_numpy(x).to(device, dtype), itertools.cycle(copies)
        return Call(lambda: next(turns)(own), lambda: copies[0](own).float().cpu().numpy(), len(copies))

    return Layout("", nbytes, bind)


def _ours(spec: MatmulSpec, weights: Weights, x: np.ndarray, kept: Kept) -> list[Layout]:
    storage = _storage(spec, weights, kept)
    data = storage.matrix.data

    def copy() -> Multiply:
        twin = CudaStorage(
            storage.format, dataclasses.replace(storage.matrix, data=data.clone()), storage.gpu
        )
        return functools.partial(qbench.qmatmul, w=qbench.QTensor._wrap(twin, weights.shape))

    copies = kept("ours", lambda _: [copy() for _ in range(spec.copies(weights.shape, data.nbytes))])
    if spec.tune:
        with tune.enabled():
            copies[0](torch.zeros(x.shape, dtype=torch.float16, device=data.device))
    return [_layout(copies, data.nbytes, data.device, torch.float16)]


def _dense(spec: MatmulSpec, weights: Weights, _: np.ndarray, kept: Kept) -> list[Layout]:
    def load(_: object) -> list[Layout]:
        floats = _storage(spec, weights, kept).dequantize(slice(0, weights.shape[0]), torch.float16)
        others = (floats.clone() for _ in range(spec.copies(weights.shape, floats.nbytes) - 1))
        copies = [functools.partial(torch.nn.functional.linear, weight=each) for each in (floats, *others)]
        return [_layout([*copies], floats.nbytes, floats.device, torch.float16)]

    return kept("dense", load)


def _int4(spec: MatmulSpec, weights: Weights, _: np.ndarray, kept: Kept) -> list[Layout]:
    def load(_: object) -> list[Layout]:
        packed, factors = _pack_int4(weights, _storage(spec, weights, kept).matrix.data.device)
        multiply, nbytes = int4_functions("cuda")[1], packed.nbytes + factors.nbytes

        def copy() -> Multiply:
            own = packed.clone(), blocks.BLOCK, factors.clone()
            return lambda x: multiply(x, *own)

        copies = [copy() for _ in range(spec.copies(weights.shape, nbytes))]
        return [_layout(copies, nbytes, packed.device, torch.bfloat16)]

    return kept("int4", load)


def _pack_int4(weights: Weights, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Its weight is scale * (code - 8) + zero, and of two codes in a byte it wants the first on top."""
    rows, cols = weights.shape
    if weights.format not in ("q4_0", "q4_1"):
        raise Unavailable(f"has no {weights.format}")
    if rows % 8:
        raise Unavailable("needs a multiple of 8 rows")
    codes, scales, minimums = blocks.split(weights)
    zeros = np.zeros_like(scales) if minimums is None else minimums + 8 * scales
    factors = torch.from_numpy(np.stack([scales.T, zeros.T], -1)).to(device, torch.bfloat16).contiguous()
    pairs = torch.from_numpy((codes[..., ::2] << 4 | codes[..., 1::2]).reshape(rows, cols // 2))
    inner_tiles = math.gcd(cols // 16, 8)
    try:
        pack, multiply = int4_functions("cuda")
        packed = pack(pairs.to(device), inner_tiles)
        multiply(factors.new_zeros((1, cols)), packed, blocks.BLOCK, factors)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError) as error:
        raise Unavailable(f"refuses this case: {str(error).splitlines()[0]}") from error
    return packed, factors
