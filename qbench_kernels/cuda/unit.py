"""Triton code that decodes units: the only part of a kernel that knows the layout.

Every tensor here has one element for each unit of a tile, and a unit's 32 weights are a tuple of such
tensors. So nothing moves between threads, and every shift and mask is a constant.

A GPU converts integers to floats at an eighth of its full rate. Instead, a code is OR-ed into the
mantissa of a power of two, which is then subtracted. That is exact.
"""

import functools
import hashlib

import triton
import triton.language as tl

from qbench_kernels.cuda import layout

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# The compiler wants constants wrapped, and the interpreter cannot shift by wrapped ones.
_constant = (lambda value: value) if INTERPRETED else tl.constexpr

UNIT = _constant(layout.UNIT)
CHUNK_UNITS = _constant(layout.CHUNK_UNITS)
PANEL_ROWS = _constant(layout.PANEL_ROWS)
_SIGNS = _constant(0x80008000)  # of a pair of 16-bit floats


class _Constants:
    """A dataclass with its fields wrapped. Its repr keys Triton's cache."""

    def __init__(self, fields: object) -> None:
        self._digest = hashlib.sha256(repr(fields).encode()).hexdigest()[:24]
        for name, value in vars(fields).items():
            nested = isinstance(value, layout.Factor | layout.Meaning)
            setattr(self, name, _constant(_Constants(value) if nested else value))

    def __repr__(self) -> str:
        return f"layout_{self._digest}"


@functools.cache
def constants(fields: layout.Layout) -> object:
    """What to pass as a kernel's argument L."""
    return _Constants(fields)


@triton.jit
def load_unit(panel, unit, row, L: tl.constexpr):
    """A unit as it is stored: its words, and a record of each factor. `row` counts within the panel."""
    chunk, within = unit // L.chunk_units, unit % L.chunk_units
    pointers = panel.to(tl.pointer_type(tl.uint32))
    pointers += (chunk * (L.words * L.chunk_units) + within) * PANEL_ROWS + row
    words = ()
    for word in tl.static_range(L.words):
        words += (tl.load(pointers + word * L.chunk_units * PANEL_ROWS),)
    scales = _load_record(panel, unit, row, L.block_scales), _load_record(panel, unit, row, L.group_scales)
    mins = _load_record(panel, unit, row, L.block_mins), _load_record(panel, unit, row, L.group_mins)
    return words, scales, mins


@triton.jit
def _load_record(panel, unit, row, F: tl.constexpr):
    record = tl.full((), 0, tl.uint32)
    for byte in tl.static_range(F.record_bytes):
        at = F.at + (unit // F.units * F.record_bytes + byte) * PANEL_ROWS
        record |= tl.load(panel + (at + row)).to(tl.uint32) << 8 * byte
    return record


@triton.jit
def decode_lanes(stored, L: tl.constexpr):
    """The words that hold a unit's codes in lanes, after any table."""
    words = ()
    for word in tl.static_range(L.lane_bits):
        lanes = _part(stored, word, L.lane_bits, L.parts[0][0], 0)
        for part in tl.static_range(1, len(L.parts)):
            lanes |= _part(stored, word, L.lane_bits, L.parts[part][0], L.parts[part][1])
        if len(L.codes.table):
            words += _look_up(lanes, L.codes)
        else:
            words += (lanes,)
    return words


@triton.jit
def _part(stored, WORD: tl.constexpr, LANE: tl.constexpr, BITS: tl.constexpr, LOW: tl.constexpr):
    """One part's share of a word of lanes."""
    LAYERS: tl.constexpr = LANE // BITS
    DOWN: tl.constexpr = WORD % LAYERS * BITS - LOW
    word = stored[LOW + WORD // LAYERS]
    if LAYERS > 1:
        word = word >> DOWN if DOWN >= 0 else word << -DOWN
        word &= (0xFFFFFFFF // ((1 << LANE) - 1)) * ((1 << BITS) - 1) << LOW
    return word


@triton.jit
def _look_up(nibbles, M: tl.constexpr):
    """The table's entries for eight nibbles, as two words of bytes."""
    found = ()
    if len(M.table) == 2:
        for half in tl.static_range(2):
            found += (_pick_bytes(M.table[0], M.table[1], nibbles >> 16 * half),)
    else:
        within, which = nibbles & 0x77777777, _mask_into(nibbles >> 1, 0x44444444, 0x32103210)
        for half in tl.static_range(2):
            first = _pick_bytes(M.table[0], M.table[1], within >> 16 * half)
            second = _pick_bytes(M.table[2], M.table[3], within >> 16 * half)
            found += (_pick_bytes(first, second, which >> 16 * half),)
    return found


@triton.jit
def _pick_bytes(low, high, selector):
    """Byte i of the result is the byte of `high:low` that nibble i of `selector` names, from 0 to 7."""
    low, high = tl.cast(low, tl.uint32), tl.cast(high, tl.uint32)
    if INTERPRETED:
        both = high.to(tl.uint64) << 32 | low.to(tl.uint64)
        picked = selector & 0
        for byte in tl.static_range(4):
            # No mask to three bits: the instruction gives the fourth another meaning, so tests must see it.
            picked |= (both >> ((selector >> 4 * byte & 15) << 3) & 255).to(tl.uint32) << 8 * byte
    else:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.uint32, True, 1
        )
    return picked


@triton.jit
def _mask_into(word, MASK: tl.constexpr, BITS: tl.constexpr):
    """`word & MASK ^ BITS`. Left to itself, the assembler spends an instruction on each constant."""
    if INTERPRETED:
        merged = word & MASK ^ BITS
    else:
        operands = word, tl.cast(MASK, tl.uint32), tl.cast(BITS, tl.uint32)
        merged = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0x6A;", "=r,r,r,r", operands, tl.uint32, True, 1
        )
    return merged


@triton.jit
def _field(word, AT: tl.constexpr, BITS: tl.constexpr, CENTRE: tl.constexpr):
    """A bit field less CENTRE, as float32."""
    DOWN: tl.constexpr = 0 if AT + BITS <= 23 else 16
    POWER: tl.constexpr = 23 - (AT - DOWN)
    biased = _mask_into(word >> DOWN, (1 << BITS) - 1 << AT - DOWN, 127 + POWER << 23)
    return biased.to(tl.float32, bitcast=True) - ((1 << POWER) + CENTRE)


@triton.jit
def code(words, INDEX: tl.constexpr, L: tl.constexpr):
    """Code INDEX of the unit less its centre, as float32."""
    LANES: tl.constexpr = UNIT // len(words)
    AT: tl.constexpr = INDEX % 2 * 16 + INDEX % LANES // 2 * len(words)
    return _field(words[INDEX // LANES], AT, L.codes.bits, L.codes.centre)


@triton.jit
def _unpair(pair, DTYPE: tl.constexpr):
    return pair.to(tl.uint16).to(DTYPE, bitcast=True), (pair >> 16).to(tl.uint16).to(DTYPE, bitcast=True)


@triton.jit
def _pair(low, high, DTYPE: tl.constexpr):
    """Two float32 values as 16-bit floats in one word."""
    if INTERPRETED:
        low, high = low.to(DTYPE).to(tl.uint16, bitcast=True), high.to(DTYPE).to(tl.uint16, bitcast=True)
        pair = high.to(tl.uint32) << 16 | low.to(tl.uint32)
    else:
        ASM: tl.constexpr = (
            "cvt.rn.f16x2.f32 $0, $1, $2;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $1, $2;"
        )
        pair = tl.inline_asm_elementwise(ASM, "=r,f,f", [high, low], tl.uint32, True, 1)
    return pair


@triton.jit
def _fma_pairs(a, b, c, DTYPE: tl.constexpr):
    """`a * b + c` on pairs. Given single values, the compiler would pair them across rows and shuffle."""
    a, b, c = tl.cast(a, tl.uint32), tl.cast(b, tl.uint32), tl.cast(c, tl.uint32)
    if INTERPRETED:
        a, b, c = _unpair(a, DTYPE), _unpair(b, DTYPE), _unpair(c, DTYPE)
        low = a[0].to(tl.float32) * b[0].to(tl.float32) + c[0].to(tl.float32)
        high = a[1].to(tl.float32) * b[1].to(tl.float32) + c[1].to(tl.float32)
        result = _pair(low, high, DTYPE)
    else:
        ASM: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if DTYPE.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(ASM, "=r,r,r,r", [a, b, c], tl.uint32, True, 1)
    return result


@triton.jit
def _code_pair(words, PAIR: tl.constexpr, CENTRE: tl.constexpr, DTYPE: tl.constexpr, L: tl.constexpr):
    """Two neighbouring codes less CENTRE, as a pair."""
    MANTISSA: tl.constexpr = DTYPE.fp_mantissa_width
    LANE: tl.constexpr = len(words)
    PAIRS: tl.constexpr = 16 // LANE
    ONES: tl.constexpr = 0x10001 * (DTYPE.exponent_bias << MANTISSA)
    if L.codes.bits > MANTISSA:
        # A byte in bfloat16: 128 plus its low seven bits, less 128 if its top bit is set and 256 if not.
        tl.static_assert(CENTRE == 128)
        word = words[PAIR // 2] >> PAIR % 2 * 8
        biased, bias = _mask_into(word, 0x007F007F, 0x43004300), _mask_into(word, 0x00800080, 0xC380C380)
    else:
        # One shift serves all the lanes that fit in the mantissa together.
        AT: tl.constexpr = PAIR % PAIRS % ((MANTISSA - L.codes.bits) // LANE + 1) * LANE
        POWER: tl.constexpr = 0x10001 * (DTYPE.exponent_bias + MANTISSA - AT << MANTISSA)
        word = words[PAIR // PAIRS] >> PAIR % PAIRS * LANE - AT
        biased = _mask_into(word, 0x10001 * ((1 << L.codes.bits) - 1 << AT), POWER)
        bias = tl.cast(_SIGNS + POWER + 0x10001 * (CENTRE << AT), tl.uint32)
    return _fma_pairs(biased, ONES, bias, DTYPE)


@triton.jit
def _block_factor(stored, TYPE: tl.constexpr, EXPONENT: tl.constexpr):
    """The scale in the low bits of `stored`, times 2**EXPONENT."""
    if TYPE == "FP16":
        value = stored.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 2.0**EXPONENT
    elif TYPE == "E8M0":
        # In two halves, as the smallest powers are subnormal in float32.
        half = stored >> 1 & 127
        value = (half + 64 << 23).to(tl.float32, bitcast=True)
        value *= ((stored & 255) - half + (63 + EXPONENT) << 23).to(tl.float32, bitcast=True)
    else:
        tl.static_assert(TYPE == "UE4M3")
        as_half = tl.where(stored & 255 == 127, 0, (stored & 127) << 7).to(tl.uint16)
        value = as_half.to(tl.float16, bitcast=True).to(tl.float32) * 2.0 ** (8 + EXPONENT)
    return value


@triton.jit
def _group_factor(records, AT: tl.constexpr, F: tl.constexpr):
    M: tl.constexpr = F.meaning
    if len(M.table):
        value = _field(_look_up(records >> AT & (1 << F.bits) - 1, M)[0], 0, M.bits, M.centre)
    else:
        value = _field(records, AT, M.bits, M.centre)
    if M.step != 1 or M.remainder != 0:
        value = value * M.step + M.remainder
    return value


@triton.jit
def _products(records, BLOCK: tl.constexpr, GROUP: tl.constexpr, EXPONENT: tl.constexpr, L: tl.constexpr):
    """Block factor times group factor, for each group of the unit."""
    blocks, groups = records
    products = ()
    for group in tl.static_range(L.groups):
        product = _block_factor(blocks >> group % BLOCK.count * BLOCK.bits, L.scale_type, EXPONENT)
        if GROUP.record_bytes:
            product *= _group_factor(groups, group * GROUP.bits, GROUP)
        products += (product,)
    return products


@triton.jit
def decode_factors(scale_records, min_records, L: tl.constexpr):
    """Each group's float32 slope and intercept: weight = slope * code + intercept. Intercepts may be ()."""
    scales = _products(scale_records, L.block_scales, L.group_scales, L.exponent, L)
    if L.min_sign:
        mins = _products(min_records, L.block_mins, L.group_mins, 0, L)
    slopes, intercepts = (), ()
    for group in tl.static_range(L.groups):
        slopes += (scales[group] * L.codes.step,)
        if L.min_sign and L.codes.remainder:
            intercepts += (mins[group] * L.min_sign + scales[group] * L.codes.remainder,)
        elif L.min_sign:
            intercepts += (mins[group] * L.min_sign,)
        elif L.codes.remainder:
            intercepts += (scales[group] * L.codes.remainder,)
    return slopes, intercepts


@triton.jit
def load_weights(panel, unit, row, DTYPE: tl.constexpr, EXACT: tl.constexpr, L: tl.constexpr):
    """The weights in DTYPE, as a tensor with a last dimension of 32.

    EXACT rounds once, from the true value. Otherwise 16-bit weights are computed two at a time.
    """
    stored, scales, mins = load_unit(panel, unit, row, L)
    words = decode_lanes(stored, L)
    slopes, intercepts = decode_factors(scales, mins, L)
    FITS: tl.constexpr = L.codes.bits <= DTYPE.fp_mantissa_width or L.codes.centre == 128
    PAIRED: tl.constexpr = not EXACT and DTYPE.primitive_bitwidth == 16 and FITS
    # Counting from the middle code keeps both terms small, and with them their rounding errors.
    MIDDLE: tl.constexpr = 1 << L.codes.bits - 1 if PAIRED and len(intercepts) else L.codes.centre
    SIZE: tl.constexpr = UNIT // L.groups
    weights = ()
    for group in tl.static_range(L.groups):
        slope = slopes[group]
        if len(intercepts):
            intercept = intercepts[group]
            if L.codes.centre != MIDDLE:
                intercept += slope * (MIDDLE - L.codes.centre)
        if PAIRED:
            slope = _pair(slope, slope, DTYPE)
            intercept = _pair(intercept, intercept, DTYPE) if len(intercepts) else _SIGNS
        for index in tl.static_range(group * SIZE, (group + 1) * SIZE, 2):
            if PAIRED:
                codes = _code_pair(words, index // 2, MIDDLE, DTYPE, L)
                weights += _unpair(_fma_pairs(codes, slope, intercept, DTYPE), DTYPE)
            else:
                for at in tl.static_range(index, index + 2):
                    value = code(words, at, L)
                    weights += (tl.fma(value, slope, intercept) if len(intercepts) else value * slope,)
    stacked = _join_halves(_join_halves(_join_halves(_join_halves(_join_halves(weights)))))[0]
    return stacked.reshape(weights[0].shape + [UNIT]).to(DTYPE)  # noqa: RUF005 (Triton cannot unpack)


@triton.jit
def _join_halves(tensors):
    joined = ()
    for index in tl.static_range(len(tensors) // 2):
        joined += (tl.join(tensors[index], tensors[index + len(tensors) // 2]),)
    return joined
