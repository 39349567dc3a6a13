"""The tensor-core kernel, and the sum of its splits. Arguments and offsets are as in `kernels`."""

import triton
import triton.language as tl

from qbench_kernels.cuda.kernels import choose_expert
from qbench_kernels.cuda.unit import CHUNK_UNITS, PANEL_ROWS, UNIT, load_weights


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
        first, exists = choose_expert(ids, token_tile, first, rows, experts)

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
    if DOTS * TOKENS > 32:  # in halves, or the addresses of the results would not fit in the registers
        halves = ()
        for dot in tl.static_range(DOTS):
            low, high = tl.split(totals[dot].reshape(ROWS, 2, TOKENS // 2).permute(0, 2, 1))
            halves += (low, high)
        totals = halves
    WIDTH: tl.constexpr = DOTS * TOKENS // len(totals)
    for part in tl.static_range(len(totals)):
        total = totals[part].reshape(2, WARPS, 2, 8, WIDTH).permute(1, 3, 0, 2, 4).reshape(ROWS, WIDTH)
        if ids is not None:
            total = tl.where(exists, total, float("nan"))
        token, is_token = _tokens(order, first_token, part * WIDTH + tl.arange(0, WIDTH)[None, :], tokens)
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
