"""The Triton kernels. `weights` is a matrix's panels, and its rows start `first` rows into them.

A program finds its own place with 64-bit offsets, and the elements of its tile with 32-bit ones.
"""

import triton
import triton.language as tl

from qbench_kernels.cuda.unit import (
    CHUNK_UNITS,
    PANEL_ROWS,
    UNIT,
    code,
    decode_factors,
    decode_lanes,
    load_unit,
    load_weights,
)


@triton.jit
def _choose_expert(ids, index, first, rows, experts):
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
        first, exists = _choose_expert(ids, token, first, rows, experts)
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


@triton.jit(do_not_specialize=["first", "rows", "tokens", "experts", "slots"])
def matmul(
    x,
    weights,
    bias,
    ids,
    order,
    y,
    first,
    rows,
    tokens,
    experts,
    slots,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    RUN: tl.constexpr,
    STEPS: tl.constexpr,
):
    """A tile of ROWS by TOKENS, over STEPS chunks. Split s of the columns writes y[s].

    The weights are the left operand, which tensor cores take from registers: a thread holds four rows,
    and every fourth RUN of their columns. The order of rows and of columns is ours to choose, so the tile
    lists them such that these are one unit of one panel, just what the thread has loaded and decoded.
    Any RUN gives the right result; the wrong one sends the weights through shared memory.

    With `ids`, tile i multiplies by expert ids[i] the tokens that `order` lists for it; -1 is no token.
    """
    token_tiles = tl.cdiv(tokens, TOKENS)
    token_tile, row_tile = tl.program_id(0) % token_tiles, tl.program_id(0) // token_tiles
    token = token_tile.to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    if ids is not None:
        if tl.load(order + token_tile * TOKENS) < 0:
            return
        first, exists = _choose_expert(ids, token_tile, first, rows, experts)
        token = tl.load(order + token)
        present = token >= 0
        source = token // slots
    else:
        present = token < tokens
        source = token

    PANELS: tl.constexpr = ROWS // PANEL_ROWS
    WARPS: tl.constexpr = PANELS // 8
    first_panel = first // PANEL_ROWS + row_tile.to(tl.int64) * PANELS
    spare = ((first + rows - 1) // PANEL_ROWS - first_panel).to(tl.int32)
    panel = weights + first_panel * L.panel_bytes
    thread, row = tl.arange(0, 32 * WARPS)[:, None], tl.arange(0, PANEL_ROWS)[None, :]
    panel += tl.minimum(thread // CHUNK_UNITS, spare) * L.panel_bytes
    column = tl.arange(0, CHUNK_UNITS * UNIT)
    # Short runs make small copies, whose addresses would fill the registers if there are many tokens.
    # Then x is copied as it lies, and put in order afterwards.
    REORDERS: tl.constexpr = RUN < 8 and TOKENS > 16
    x_unit = column // UNIT if REORDERS else column // RUN % CHUNK_UNITS
    if not REORDERS:
        column = x_unit * UNIT + column // (RUN * CHUNK_UNITS) * RUN + column % RUN
    x += source[None, :] * L.cols + column[:, None]
    RAGGED: tl.constexpr = L.units % (STEPS * CHUNK_UNITS) != 0
    DTYPE: tl.constexpr = x.dtype.element_ty

    total = tl.full((ROWS, TOKENS), 0.0, tl.float32)
    for step in range(STEPS):
        start = (tl.program_id(1) * STEPS + step) * CHUNK_UNITS
        unit = start + thread % CHUNK_UNITS
        unit = tl.minimum(unit, L.units - 1) if RAGGED else unit
        tile = load_weights(panel, unit, row, DTYPE, False, L)
        tile = tile.reshape(WARPS, 8, CHUNK_UNITS, 2, 2, UNIT // RUN, RUN).permute(3, 0, 4, 1, 5, 2, 6)
        needed = present[None, :] & (start + x_unit < L.units)[:, None] if RAGGED else present[None, :]
        inputs = tl.load(x + start * UNIT, needed, 0.0)
        if REORDERS:
            inputs = inputs.reshape(CHUNK_UNITS, UNIT // RUN, RUN, TOKENS).permute(1, 0, 2, 3)
            inputs = inputs.reshape(CHUNK_UNITS * UNIT, TOKENS)
        total = tl.dot(tile.reshape(ROWS, CHUNK_UNITS * UNIT), inputs, total, input_precision="ieee")

    total = total.reshape(2, WARPS, 2, 8, TOKENS).permute(1, 3, 0, 2, 4).reshape(ROWS, TOKENS)
    output = first_panel * PANEL_ROWS - first + tl.arange(0, ROWS)
    wanted = (output >= 0) & (output < rows)
    if bias is not None:
        total += tl.load(bias + output, wanted).to(tl.float32)[:, None]
    if ids is not None:
        total = tl.where(exists, total, float("nan"))
    y += (tl.program_id(1).to(tl.int64) * tokens + token[None, :]) * rows + output[:, None]
    tl.store(y, total, wanted[:, None] & present[None, :])


@triton.jit(do_not_specialize=["size"])
def add_splits(partial, bias, y, rows, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """The sum of split-K's partial results, in a fixed order: atomics would change it from call to call."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    partial += index
    total = tl.load(partial, inside)
    for _ in tl.static_range(1, SPLITS):
        partial += size
        total += tl.load(partial, inside)
    if bias is not None:
        total += tl.load(bias + index % rows, inside).to(tl.float32)
    tl.store(y + index, total, inside)


@triton.jit(do_not_specialize=["first", "rows"])
def decode(weights, ids, out, first, rows, L: tl.constexpr, THREADS: tl.constexpr):
    """THREADS units of one panel, or with `ids` of the row that ids[i] names: NaN if there is none."""
    PIECES: tl.constexpr = (L.units + THREADS - 1) // THREADS
    start, index = tl.program_id(0) % PIECES * THREADS, (tl.program_id(0) // PIECES).to(tl.int64)
    if ids is not None:
        chosen, exists = _choose_expert(ids, index, first, 1, rows)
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
