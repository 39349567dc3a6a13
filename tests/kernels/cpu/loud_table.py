"""Prints the table of docs/api.md that shows how many loud channels the quiet ones survive."""

import numpy as np

from qbench._parity.loud import rounded


def in_plain_blocks(x):
    blocks = x.astype(np.float64).reshape(-1, 32)
    steps = np.abs(blocks).max(axis=1, keepdims=True) / 127
    return (np.rint(blocks / steps) * steps).reshape(x.shape)


def error(count, louder, rounding=rounded):
    random = np.random.default_rng(0)
    x = random.standard_normal((2000, 256), np.float32)
    columns = random.random(x.shape).argsort()[:, :count]
    np.put_along_axis(x, columns, louder(np.take_along_axis(x, columns, axis=1)), axis=1)
    return np.square(rounding(x) - x).sum() / (len(x) * (256 - count))


ROWS = {
    "Set to ±10": [lambda values: 10 * np.sign(values)],
    "Set to ±1,000": [lambda values: 1000 * np.sign(values)],
    "Multiplied by 10": [lambda values: 10 * values],
    "Multiplied by 1,000": [lambda values: 1000 * values],
    "The same, in llama.cpp's plain blocks of 32": [lambda values: 1000 * values, in_plain_blocks],
}

if __name__ == "__main__":
    for title, how in ROWS.items():
        cells = (
            f"{error(count, *how):.1e}".replace("e-0", "e-").replace("e+00", "")
            for count in (0, 1, 4, 8, 16, 32)
        )
        print("|", " | ".join([title, *cells]), "|")
