"""The quantized checkpoints that convert: FP8 weights with their scales, and gpt-oss's MXFP4 experts."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qbench._families.family import Family
from qbench._families.settings import ConfigKeys
from qbench._quantizer.weight_files import BYTES, EXPONENTS, FP8
from qbench.gguf import _spec
from qbench.gguf._lazy import LazyTensor

Tensors = dict[str, LazyTensor]
_Block = tuple[int, int]  # the rows and columns that share a scale

# For rounding activations, keys and values to FP8, which a GGUF model does not do.
_OF_ACTIVATIONS = re.compile(r".*[._](input|output|activation|[qkv]|kv)_(scale(_ub)?|zero_point)")
_FLOAT_LAYERS = ("parameter", "absent", "float16", "bfloat16", "float32")  # in a model that qbench saved


def unpacker(family: Family, *configs: Mapping[str, Any]) -> Callable[[Tensors], Tensors]:
    """What turns the stored tensors into weights, by config.json and its `text_config`."""
    if any(config.get("quantization") for config in configs):
        raise _refusal("by MLX")
    given = next(filter(None, (ConfigKeys(config).object("quantization_config") for config in configs)), {})
    keys, method = ConfigKeys(given), given.get("quant_method")
    layers = ConfigKeys(keys.object("layers"))
    if not given or (
        method == "qbench"
        and all(layers.object(n).get("format") in _FLOAT_LAYERS for n in keys.object("layers"))
    ):
        return dict
    if method == "mxfp4" and family.interleaves_experts:
        return _with_mxfp4
    if method in ("fp8", "fbgemm_fp8"):
        return functools.partial(_with_fp8, _blocks([given.get("weight_block_size")]))
    if method == "compressed-tensors":
        return functools.partial(_with_fp8, _compressed_blocks(keys))
    raise _refusal(f"with {method!r:.40}" if method else "as its quantization_config says")


def _refusal(how: str) -> ValueError:
    return ValueError(
        f"the model is quantized already, {how}. qbench takes floats or FP8, so use its original"
    )


def _compressed_blocks(keys: ConfigKeys) -> set[_Block]:
    """Those of compressed-tensors, if that has done nothing to the weights but round them to FP8."""
    if keys.object("transform_config") or keys.object("sparsity_config").get("format", "dense") != "dense":
        raise _refusal("and its weights are rotated or sparse")
    groups = ConfigKeys(keys.object("config_groups"))
    schemes = [ConfigKeys(groups.object(name)).object("weights") for name in keys.object("config_groups")]
    for scheme in filter(None, schemes):
        if (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
            raise _refusal(f"to {scheme.get('type', 'int')!s:.20}{scheme.get('num_bits', 8)!s:.20}")
    return _blocks(
        [s.get("block_structure") or (s.get("group_size") and [1, s["group_size"]]) for s in schemes]
    )


def _blocks(given: list[Any]) -> set[_Block]:
    blocks = [block for block in given if block and block != [1, -1]]  # which stands for whole rows
    for block in blocks:
        if not isinstance(block, list) or len(block) != 2 or not all(type(n) is int and n > 0 for n in block):
            raise ValueError(f"an FP8 block must be two positive sizes, not {block!r:.40}")
    return {(rows, cols) for rows, cols in blocks}


def _with_fp8(blocks: set[_Block], stored: Tensors) -> Tensors:
    found = {name: tensor for name, tensor in stored.items() if not _OF_ACTIVATIONS.fullmatch(name)}
    for name, codes in stored.items():
        if codes.type in FP8 and name in found:
            # Despite its name, the first is a factor too.
            if not (scales := found.pop(f"{name}_scale_inv", None) or found.pop(f"{name}_scale", None)):
                raise ValueError(f"{name!r} is {codes.type.name}, and its scale is missing")
            if (zeros := found.pop(f"{name}_zero_point", None)) and zeros.whole().any():
                raise _refusal(f"with the zero points {zeros.name!r}")
            found[name] = _scaled(codes, scales, blocks)
    return found


def _scaled(codes: LazyTensor, scales: LazyTensor, blocks: set[_Block]) -> LazyTensor:
    """A matrix or a stack of them, with a scale for each matrix, each row or each block."""
    misfit = ValueError(f"{scales.name!r} has the shape {scales.shape}, which does not fit {codes.shape}")
    if len(codes.shape) < 2 or len(scales.shape) > len(codes.shape) or 0 in scales.shape:
        raise misfit
    if scales.type not in (BYTES, EXPONENTS) and scales.type.name not in _spec.FLOATS:
        raise ValueError(f"{scales.name!r} is {scales.type.name}, which is no type for scales")
    *stack, rows, cols = codes.shape
    grid = (*scales.shape, *[1] * (len(codes.shape) - len(scales.shape)))
    # The last block of a row or a column may be short, and then only the config has the size.
    fitting = [block for block in blocks if (-(-rows // block[0]), -(-cols // block[1])) == grid[-2:]]
    is_even = not (rows % grid[-2] or cols % grid[-1])
    if len(fitting) > 1 or not (fitting or is_even) or list(grid[:-2]) not in (stack, [1] * len(stack)):
        raise misfit
    height, width = fitting[0] if fitting else (rows // grid[-2], cols // grid[-1])
    values = np.arange(256, dtype=np.uint8).view(getattr(codes.type, "dtype", None)).astype(np.float32)

    def read(some: slice) -> np.ndarray:
        matrix, row = np.divmod(np.arange(some.start, some.stop), rows)
        table = scales.read(slice(0, scales.rows))
        table = (table.view(EXPONENTS.dtype) if scales.type is BYTES else table).reshape(-1, *grid[-2:])
        factors = table[matrix % len(table), row // height].astype(np.float32)
        return values[codes.read(some).view(np.uint8)] * factors.repeat(min(width, cols), 1)[:, :cols]

    return LazyTensor(codes.name, _spec.PLAIN["f32"], codes.shape, read)


def _with_mxfp4(stored: Tensors) -> Tensors:
    """gpt-oss is published with the codes and the scales of its experts as two tensors."""
    found = dict(stored)
    for name in [name.removesuffix("_blocks") for name in stored if name.endswith("_proj_blocks")]:
        codes, scales = found.pop(f"{name}_blocks"), found.pop(f"{name}_scales", None)
        if not scales or len(scales.shape) != 3 or codes.shape != (*scales.shape, 16):
            raise ValueError(f"{codes.name!r} has no scales of its shape")
        if not codes.type == scales.type == BYTES:
            raise ValueError(f"{codes.name!r} and its scales must be u8")
        shape = (*scales.shape[:2], 32 * scales.shape[2])
        read = functools.partial(_mxfp4_rows, codes, scales)
        found[name] = LazyTensor(name, _spec.TYPES_BY_NAME["mxfp4"], shape, read)
    return found


def _mxfp4_rows(codes: LazyTensor, scales: LazyTensor, rows: slice) -> np.ndarray:
    """A checkpoint's byte has two neighbours, and GGUF's has two weights that are half a block apart."""
    blocks = scales.shape[-1]
    pairs = codes.read(slice(rows.start * blocks, rows.stop * blocks))
    halves = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, 2, 16)
    packed = np.concatenate([scales.read(rows).reshape(-1, 1), halves[:, 0] | halves[:, 1] << 4], 1)
    return packed.reshape(rows.stop - rows.start, -1)
