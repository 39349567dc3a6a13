"""The matrix-vector and decode kernels.

`weights` is a matrix's panels, and its rows start `first` rows into them.
A program finds its own place with 64-bit offsets, and the elements of its tile with 32-bit ones.
"""

import triton
import triton.language as tl

from qbench_kernels.cuda.unit import (
    PANEL_ROWS,
    UNIT,
    code,
    decode_factors,
    decode_lanes,
    load_unit,
    load_weights,
)


@triton.jit
def choose_expert(ids, index, first, rows, experts):
    """Where the chosen expert's rows start, and whether there is such an expert."""
    expert = tl.load(ids + index)
    exists = (expert >= 0) & (expert < experts)
    return first + tl.where(exists, expert, 0) * rows, exists


@triton.jit
def _load_eight(pointers):
    """Eight consecutive activations from each pointer, in 16-byte loads, as a tuple of float32 columns."""
    COUNT: tl.constexpr = 128 // pointers.dtype.element_ty.primitive_bitwidth
    values = ()
    for start in tl.static_range(0, 8, COUNT):
        loaded = tl.load(pointers[:, None] + (start + tl.arange(0, COUNT))[None, :])
        if COUNT == 8:
            first, second = tl.split(loaded.reshape(pointers.shape[0], 2, 2, 2).permute(0, 2, 3, 1))
            values += _split_four(first) + _split_four(second)
        else:
            values += _split_four(loaded.reshape(pointers.shape[0], 2, 2))
    return values


@triton.jit
def _split_four(values):
    even, odd = tl.split(values.to(tl.float32))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit(do_not_specialize=["first", "rows", "tokens", "experts", "slots"])
def matvec(
    x,
    weights,
    bias,
    ids,
    y,
    first,
    rows,
    tokens,
    experts,
    slots,
    L: tl.constexpr,
    PANELS: tl.constexpr,
    THREADS: tl.constexpr,
):
    """One token by a few panels, in float32 throughout. Each thread takes every THREADS-th unit.

    With `ids`, token t multiplies row t // slots of x by expert ids[t], which has `rows` rows.
    """
    token, tile = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    if ids is not None:
        first, exists = choose_expert(ids, token, first, rows, experts)
        x += (token // slots).to(tl.int64) * L.cols
    else:
        x += token.to(tl.int64) * L.cols
    first_panel = first // PANEL_ROWS + tile.to(tl.int64) * PANELS
    last_panel = (first + rows - 1) // PANEL_ROWS
    row = tl.arange(0, PANEL_ROWS)
    SIZE: tl.constexpr = UNIT // L.groups

    totals = ()
    for _ in tl.static_range(PANELS):
        totals += (tl.full((THREADS, PANEL_ROWS), 0.0, tl.float32),)
    for start in range(0, L.units, THREADS):
        # Spare threads repeat the last unit and discard the result, which costs less than masked loads.
        asked = start + tl.arange(0, THREADS)
        unit = tl.minimum(asked, L.units - 1) if L.units % THREADS else asked
        loaded = ()
        for index in tl.static_range(PANELS):
            panel = weights + tl.minimum(first_panel + index, last_panel) * L.panel_bytes
            loaded += (load_unit(panel, unit[:, None], row[None, :], L),)
        # To save registers the assembler would put off each load until its use, and wait for each in turn.
        tl.debug_barrier()
        inputs = ()
        for eighth in tl.static_range(0, UNIT, 8):
            inputs += _load_eight(x + (unit * UNIT + eighth))
        updated = ()
        for index in tl.static_range(PANELS):
            stored, scales, mins = loaded[index]
            words = decode_lanes(stored, L)
            slopes, intercepts = decode_factors(scales, mins, L)
            total = totals[index]
            for group in tl.static_range(L.groups):
                input_sum = inputs[group * SIZE]
                dot = code(words, group * SIZE, L) * input_sum[:, None]
                for at in tl.static_range(group * SIZE + 1, (group + 1) * SIZE):
                    dot = tl.fma(code(words, at, L), inputs[at][:, None], dot)
                    if len(intercepts):
                        input_sum += inputs[at]
                total = tl.fma(slopes[group], dot, total)
                if len(intercepts):
                    total = tl.fma(intercepts[group], input_sum[:, None], total)
            updated += (tl.where((unit == asked)[:, None], total, totals[index]),)
        totals = updated

    for index in tl.static_range(PANELS):
        output = (first_panel + index) * PANEL_ROWS - first + row
        wanted = (output >= 0) & (output < rows)
        result = tl.sum(totals[index], 0)
        if bias is not None:
            result += tl.load(bias + output, wanted).to(tl.float32)
        if ids is not None:
            result = tl.where(exists, result, float("nan"))
        tl.store(y + token.to(tl.int64) * rows + output, result, wanted)


@triton.jit(do_not_specialize=["first", "rows"])
def decode(weights, ids, out, first, rows, L: tl.constexpr, THREADS: tl.constexpr):
    """THREADS units of one panel, or with `ids` of the row that ids[i] names: NaN if there is none."""
    PIECES: tl.constexpr = (L.units + THREADS - 1) // THREADS
    start, index = tl.program_id(0) % PIECES * THREADS, (tl.program_id(0) // PIECES).to(tl.int64)
    if ids is not None:
        chosen, exists = choose_expert(ids, index, first, 1, rows)
        panel, row = chosen // PANEL_ROWS, (chosen % PANEL_ROWS).to(tl.int32) + tl.arange(0, 1)
        output = index + tl.arange(0, 1)
        wanted = output >= 0
    else:
        panel, row = first // PANEL_ROWS + index, tl.arange(0, PANEL_ROWS)
        output = panel * PANEL_ROWS - first + row
        wanted = (output >= 0) & (output < rows)
    unit = tl.minimum(start + tl.arange(0, THREADS), L.units - 1)[:, None]
    DTYPE: tl.constexpr = out.dtype.element_ty
    tile = load_weights(weights + panel * L.panel_bytes, unit, row[None, :], DTYPE, True, L)
    tile = tile.permute(1, 0, 2).reshape(row.shape[0], THREADS * UNIT)
    if ids is not None:
        tile = tl.where(exists, tile, float("nan"))
    column = start * UNIT + tl.arange(0, THREADS * UNIT)[None, :]
    tl.store(out + output[:, None] * L.cols + column, tile, wanted[:, None] & (column < L.cols))
