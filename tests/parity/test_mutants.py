"""check_kernel catches each small fault that is planted in a correct kernel, with its default settings."""

import gguf
import numpy as np
import pytest

import qbench
from qbench import testing


def q8_0_kernel(precision, fault=None):
    """As ggml computes, in tiles of eight rows."""

    def kernel(w):
        rows, cols = w.shape
        blocks = np.frombuffer(w.to_bytes(), [("d", "<u2"), ("codes", "i1", 32)]).reshape(rows, -1)
        bits, codes = blocks["d"].copy(), blocks["codes"].astype(np.float32)
        match fault:
            case "one code is off by one":
                codes[-1, -1, 17] += 1
            case "-128 is read as -127":
                codes = codes.clip(-127)
            case "two codes of a partial tile are swapped" if rows > 8 and rows % 8:
                codes[-1, 0, :2] = codes[-1, 0, 1::-1]
            case "scales lose their sign":
                bits &= 0x7FFF
            case "subnormal scales are flushed":
                bits[bits & 0x7C00 == 0] = 0
            case "scales lose their last bit":
                bits &= 0xFFFE
            case "the last of an odd number of blocks is dropped" if cols > 64 and cols % 64:
                codes[:, -1] = 0
            case "columns past 4096 are dropped":
                codes[:, 128:] = 0
        scales, calls = bits.view(np.float16).astype(np.float32), []
        if fault == "a scale of zero gets a hidden bit":
            scales[scales == 0] = 2.0**-15

        def multiply(x):
            used = codes
            match fault:
                case "one code is off by one for a single token" if len(x) == 1:
                    used = codes.copy()
                    used[rows // 2, 0, 5] -= 1
                case "strides are ignored":
                    x = np.lib.stride_tricks.as_strided(x, strides=(4 * cols, 4))
                case "an empty batch raises":
                    x.max()
                case "activations pass through float16":
                    x = x.astype(np.float16).astype(np.float32)
                case "large activations are clamped":
                    x = x.clip(-1e6, 1e6)
                case "small activations are flushed":
                    x = np.where(np.abs(x) < 1e-12, 0, x)
            x_codes, x_scales = x.reshape(len(x), cols // 32, 32), np.ones((len(x), cols // 32), np.float32)
            if precision == "int8":
                x_codes, x_scales = quantized(x_codes, fault)
            sums = x_codes.transpose(1, 0, 2) @ used.transpose(1, 2, 0)
            if fault == "a block's sum saturates at 19 bits":
                sums = sums.clip(-(2**18), 2**18 - 1)
            y = (sums * scales.T[:, None] * x_scales.T[..., None]).sum(axis=0)
            match fault:
                case "a partial tile of tokens repeats one" if len(x) > 4 and len(x) % 4:
                    y[-1] = y[-2]
                case "the last call's result is not cleared" if calls:
                    y[:1] += calls[-1][:1]
                case "x is used as scratch":
                    x[:, 0] = 0
                case "a single token loses its axis":
                    y = y[0] if len(y) == 1 else y
            calls.append(y)
            return y

        return np.errstate(all="ignore")(multiply)

    return kernel


def quantized(blocks, fault):
    peaks = (blocks if fault == "the peak ignores negative values" else np.abs(blocks)).max(axis=2)
    steps = peaks / np.float32(63 if fault == "activations get seven bits" else 127)
    divisors = steps if fault == "a block of zeros divides by zero" else np.where(steps, steps, 1)
    rounding = np.trunc if fault == "activations are truncated" else np.rint
    if fault == "all tokens take the first one's scale":
        steps = steps[:1].repeat(len(steps), axis=0)
    return rounding(blocks / divisors[..., None]).clip(-127, 127), steps.astype(np.float16).astype(np.float32)


# With what the failure must say of each.
AT_INT8 = {
    "one code is off by one": r"q8_0 weights of shape \(1, 32\).*y\[0, 0\].*W\[0, 17\]",
    "one code is off by one for a single token": r"x of shape \(1, 32\)",
    "-128 is read as -127": r"W\[",
    "two codes of a partial tile are swapped": r"shape \(9, 32\).*y\[\d+, 8\]",
    "scales lose their sign": r"shape \(1, 32\).*negative scales",
    "subnormal scales are flushed": "subnormal scales",
    "scales lose their last bit": "",
    "a scale of zero gets a hidden bit": "scales of zero",
    "the last of an odd number of blocks is dropped": r"shape \(1, 96\)",
    "columns past 4096 are dropped": r"shape \(1, \d{4}\)",
    "strides are ignored": "of x|column-major",
    "an empty batch raises": "the kernel raised ValueError.*an empty batch",
    "a block's sum saturates at 19 bits": "extreme codes",
    "a partial tile of tokens repeats one": r"x of shape \(5, 32\).*y\[4, 0\]",
    "the last call's result is not cleared": "",
    "x is used as scratch": "wrote to x",
    "a single token loses its axis": r"has the shape \(1,\), not \(1, 1\)",
    "the peak ignores negative values": "",
    "activations get seven bits": "",
    "activations are truncated": "",
    "a block of zeros divides by zero": "is nan",
    "all tokens take the first one's scale": r"y\[1, 0\]",
}
AT_FLOAT = {
    "one code is off by one": r"W\[0, 17\]",
    "activations pass through float16": "",
    "large activations are clamped": "very large activations",
    "small activations are flushed": "very small activations",
}


@pytest.mark.parametrize("precision", ["int8", "float"])
def test_the_kernel_passes_without_a_fault(precision):
    testing.check_kernel(q8_0_kernel(precision), "q8_0", precision, examples=150)


@pytest.mark.parametrize(
    ("precision", "fault"), [*(("int8", each) for each in AT_INT8), *(("float", each) for each in AT_FLOAT)]
)
def test_a_fault_is_caught_and_shrunk(precision, fault):
    with pytest.raises(AssertionError, match="(?s)" + (AT_INT8 if precision == "int8" else AT_FLOAT)[fault]):
        testing.check_kernel(q8_0_kernel(precision, fault), ["q8_0"], precision)


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q2_k", "q4_k", "q6_k", "iq4_xs", "mxfp4", "tq2_0"])
def test_one_wrong_bit_of_a_code_is_caught_at_int8(name):
    at = {"q2_k": 20, "q4_k": 20}.get(name, 9)

    def kernel(w):
        raw = np.frombuffer(w.to_bytes(), np.uint8).reshape(len(w), -1).copy()
        raw[-1, at] ^= 1
        wrong = gguf.dequantize(raw, gguf.GGMLQuantizationType[name.upper()])
        assert np.count_nonzero(wrong != w.dequantize()) <= 1
        return lambda x: x @ wrong.T

    with pytest.raises(AssertionError, match=rf"(?s){name} weights of shape \(1, .*W\[0, "):
        testing.check_kernel(kernel, name, "int8")


def test_int8_does_not_pass_for_float():
    with pytest.raises(AssertionError, match="precision 'float'"):
        testing.check_kernel(lambda w: lambda x: qbench.qmatmul(x, w), "q4_0")
