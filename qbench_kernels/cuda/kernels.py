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


@triton.jit
def _tokens(order, first_token, place, tokens):
    """The tokens at these places of a tile, and whether there are such tokens."""
    if order is not None:
        token = tl.load(order + first_token + place).to(tl.int32)
        is_token = token >= 0
    else:
        token, is_token = first_token + place, place < (tokens - first_token).to(tl.int32)
    return token, is_token


@triton.jit(do_not_specialize=["first", "rows", "tokens", "experts", "slots", "steps"])
def matmul(
    x,
    weights,
    bias,
    ids,
    order,
    y,
    partial,
    first,
    rows,
    tokens,
    experts,
    slots,
    steps,
    L: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    DOTS: tl.constexpr,
    RUN: tl.constexpr,
):
    """A tile of ROWS by DOTS times TOKENS, over `steps` chunks. Of several splits, s writes partial[s].

    The weights are the left operand, which tensor cores take from registers: a thread holds four rows,
    and every fourth RUN of their columns. The order of rows and of columns is ours to choose, so the tile
    lists them such that these are one unit of one panel, just what the thread has loaded and decoded.
    Any RUN gives the right result; the wrong one sends the weights through shared memory.

    With `ids`, tile i multiplies by expert ids[i] the tokens that `order` lists for it; -1 is no token.
    """
    token_tiles = tl.cdiv(tokens, DOTS * TOKENS)
    token_tile, row_tile = tl.program_id(0) % token_tiles, tl.program_id(0) // token_tiles
    if ids is not None:
        if tl.load(order + token_tile * (DOTS * TOKENS)) < 0:
            return
        first, exists = _choose_expert(ids, token_tile, first, rows, experts)

    PANELS: tl.constexpr = ROWS // PANEL_ROWS
    WARPS: tl.constexpr = PANELS // 8
    first_panel = first // PANEL_ROWS + row_tile.to(tl.int64) * PANELS
    spare = ((first + rows - 1) // PANEL_ROWS - first_panel).to(tl.int32)
    panel = weights + first_panel * L.panel_bytes
    thread, row = tl.arange(0, 32 * WARPS)[:, None], tl.arange(0, PANEL_ROWS)[None, :]
    panel += tl.minimum(thread // CHUNK_UNITS, spare) * L.panel_bytes
    column = tl.arange(0, CHUNK_UNITS * UNIT)
    # With short runs, x is copied as it lies and put in order afterwards. Small copies would fill the
    # registers with addresses, and leave a wgmma in flight while the next weights overwrite its operand.
    REORDERS: tl.constexpr = RUN < 8
    x_unit = column // UNIT if REORDERS else column // RUN % CHUNK_UNITS
    if not REORDERS:
        column = x_unit * UNIT + column // (RUN * CHUNK_UNITS) * RUN + column % RUN
    RAGGED: tl.constexpr = L.units % CHUNK_UNITS != 0
    DTYPE: tl.constexpr = x.dtype.element_ty

    first_token = token_tile.to(tl.int64) * (DOTS * TOKENS)
    present, sources, totals = (), (), ()
    for dot in tl.static_range(DOTS):
        place = dot * TOKENS + tl.arange(0, TOKENS)[None, :]
        token, is_token = _tokens(order, first_token, place, tokens)
        if ids is not None:
            sources += (x + ((token // slots).to(tl.int64) * L.cols + column[:, None]),)
        else:
            sources += (x + first_token * L.cols + (place * L.cols + column[:, None]),)
        present += (is_token,)
        totals += (tl.full((ROWS, TOKENS), 0.0, tl.float32),)

    first_chunk = tl.program_id(1) * steps
    for chunk in range(
        first_chunk, tl.minimum(first_chunk + steps, (L.units + CHUNK_UNITS - 1) // CHUNK_UNITS)
    ):
        start = chunk * CHUNK_UNITS
        unit = start + thread % CHUNK_UNITS
        unit = tl.minimum(unit, L.units - 1) if RAGGED else unit
        tile = load_weights(panel, unit, row, DTYPE, False, L)
        tile = tile.reshape(WARPS, 8, CHUNK_UNITS, 2, 2, UNIT // RUN, RUN).permute(3, 0, 4, 1, 5, 2, 6)
        tile = tile.reshape(ROWS, CHUNK_UNITS * UNIT)
        updated = ()
        for dot in tl.static_range(DOTS):
            needed = present[dot] & (start + x_unit < L.units)[:, None] if RAGGED else present[dot]
            inputs = tl.load(sources[dot] + start * UNIT, needed, 0.0)
            if REORDERS:
                inputs = inputs.reshape(CHUNK_UNITS, UNIT // RUN, RUN, TOKENS).permute(1, 0, 2, 3)
                inputs = inputs.reshape(CHUNK_UNITS * UNIT, TOKENS)
            updated += (tl.dot(tile, inputs, totals[dot], input_precision="ieee"),)
        totals = updated

    first_output, output = first_panel * PANEL_ROWS - first, tl.arange(0, ROWS)[:, None]
    wanted = (output >= (-first_output).to(tl.int32)) & (output < (rows - first_output).to(tl.int32))
    for dot in tl.static_range(DOTS):
        total = totals[dot].reshape(2, WARPS, 2, 8, TOKENS).permute(1, 3, 0, 2, 4).reshape(ROWS, TOKENS)
        if ids is not None:
            total = tl.where(exists, total, float("nan"))
        token, is_token = _tokens(order, first_token, dot * TOKENS + tl.arange(0, TOKENS)[None, :], tokens)
        # The batch decides whether columns are split, so one kernel does both.
        if tl.num_programs(1) > 1:
            lines = partial + ((tl.program_id(1).to(tl.int64) * tokens + token) * rows + first_output)
            tl.store(lines + output, total, wanted & is_token)
        else:
            if bias is not None:
                total += tl.load(bias + first_output + output, wanted).to(tl.float32)
            tl.store(y + (token.to(tl.int64) * rows + first_output) + output, total, wanted & is_token)


@triton.jit(do_not_specialize=["rows", "size", "splits"])
def add_splits(partial, bias, y, rows, size, splits, MOST_SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    """The sum of split-K's partial results, in a fixed order: atomics would change it from call to call."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    partial += index
    total = tl.load(partial, inside)
    for split in tl.static_range(1, MOST_SPLITS):  # unrolled, so that the loads overlap
        partial += size
        total += tl.load(partial, index < tl.where(split < splits, size, 0), 0.0)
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
