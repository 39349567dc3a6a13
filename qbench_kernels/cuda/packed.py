"""A matrix in device memory: how it gets there and back, and its decoder in plain torch."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from qbench_kernels.cuda.layout import PANEL_ROWS, UNIT, Factor, Layout, code_bits, layout_of
from qbench_kernels.planes import Planes, Scheme, scale_values

_CHUNK_WEIGHTS = 1 << 24  # plain torch needs up to about 14 bytes for each
# Between these, the largest weight leaves float16 room for itself and for its group's step.
_FLOAT16_PEAKS = (2.0**-8, 2.0**14)

Rows = slice | torch.Tensor  # a range with both ends given, or indices on the device; all within bounds


@dataclass(frozen=True, eq=False)
class Packed:
    scheme: Scheme
    layout: Layout
    data: torch.Tensor  # uint8 (panels, panel bytes)
    first: int  # the rows of the first panel that belong to someone else
    rows: int
    fits_float16: bool

    @classmethod
    def build(
        cls, scheme: Scheme, rows: int, cols: int, planes: Callable[[slice], Planes], device: torch.device
    ) -> Packed:
        """Planes go to the device a chunk at a time, and are packed there."""
        layout = layout_of(scheme, cols)
        data = torch.zeros((-(-rows // PANEL_ROWS), layout.panel_bytes), dtype=torch.uint8, device=device)
        packed, peak = cls(scheme, layout, data, 0, rows, True), 0.0
        for chunk in packed.chunks():
            source = planes(chunk)
            packed._pack(source, chunk.start // PANEL_ROWS)
            peak = max(peak, _peak(source))
        low, high = _FLOAT16_PEAKS
        return dataclasses.replace(packed, fits_float16=not peak or low <= peak <= high).to(device)

    def to(self, device: torch.device) -> Packed:
        data = self.data.to(device)
        _tables(self.scheme, data.device)  # now, since a call that copied them would synchronize
        return dataclasses.replace(self, data=data)

    def view(self, rows: slice) -> Packed:
        start, stop = self.first + rows.start, self.first + rows.stop
        data = self.data[start // PANEL_ROWS : -(-stop // PANEL_ROWS)]
        return dataclasses.replace(self, data=data, first=start % PANEL_ROWS, rows=stop - start)

    @property
    def chunk_rows(self) -> int:
        return max(1, _CHUNK_WEIGHTS // self.layout.cols)

    def chunks(self, weights: int | None = None) -> Iterator[slice]:
        """Ranges of rows of like size, in whole panels, each with at most about this many weights."""
        count = -(-self.rows * self.layout.cols // (weights or _CHUNK_WEIGHTS))
        step = -(-self.rows // max(1, count))
        # cuBLAS is fastest on aligned columns of the result.
        step += -step % (64 if step > 512 else PANEL_ROWS)
        return (slice(start, min(start + step, self.rows)) for start in range(0, self.rows, step or 1))

    def planes(self, rows: Rows) -> Planes:
        arrays, blocks = self._unpack(rows), self.layout.cols // self.scheme.block_size
        shapes = self.scheme.plane_shapes.items()
        return Planes(
            self.scheme,
            {
                name: arrays[name].cpu().numpy().astype(dtype).reshape(len(arrays[name]), blocks, size)
                for name, (size, dtype) in shapes
            },
        )

    def decode(self, rows: Rows) -> torch.Tensor:
        """The weights in float32, exactly."""
        scheme, stored, tables = self.scheme, self._unpack(rows), _tables(self.scheme, self.data.device)

        def values(name: str) -> torch.Tensor:
            if name == "codes" and not scheme.codes.table:
                return stored[name].float().sub_(scheme.codes.offset)
            return tables[name].index_select(0, stored[name].flatten().int()).view(stored[name].shape)

        def factors(kind: str) -> torch.Tensor:
            found = values(f"block_{kind}").unsqueeze(-1)
            if f"group_{kind}" in stored:
                found = found * values(f"group_{kind}").unflatten(1, (-1, scheme.groups))
            return found.unsqueeze(-1)

        weights = values("codes").unflatten(1, (-1, scheme.groups, scheme.group_size)).mul_(factors("scales"))
        if scheme.min_sign:
            weights.add_(factors("mins"), alpha=scheme.min_sign)
        return weights.flatten(1)

    def _region(self, name: str) -> torch.Tensor:
        """A plane's bytes in place, as (panels, rows, ...) with each row's records in order."""
        layout = self.layout
        shape: tuple[int, ...]
        if name == "codes":
            shape = (layout.units // layout.chunk_units, layout.words, layout.chunk_units, PANEL_ROWS, 4)
            return self.data[:, : math.prod(shape)].unflatten(1, shape).permute(0, 4, 1, 3, 2, 5)
        factor: Factor = getattr(layout, name)
        shape = (layout.units // factor.units, factor.record_bytes, PANEL_ROWS)
        return self.data[:, factor.at : factor.at + math.prod(shape)].unflatten(1, shape).permute(0, 3, 1, 2)

    def _pack(self, planes: Planes, first_panel: int) -> None:
        tables, (rows, _) = _tables(self.scheme, self.data.device), planes.shape
        for name, array in planes.arrays.items():
            if name == "codes":
                codes = torch.from_numpy(array).to(self.data.device).view(rows, -1, UNIT)
                parts = []
                for bits, low in self.layout.parts:
                    fields = (codes >> low & (1 << bits) - 1) << tables[f"shifts {bits}"]
                    fields = fields.index_select(2, tables[f"order {bits}"])
                    parts.append(fields.unflatten(2, (-1, 8 // bits)).sum(3, dtype=torch.uint8))
                stored = torch.cat(parts, 2)
            else:
                stored = torch.from_numpy(_records(array, getattr(self.layout, name))).to(self.data.device)
            region = self._region(name)[first_panel : first_panel + -(-rows // PANEL_ROWS)]
            padded = torch.nn.functional.pad(stored, (0, 0, 0, 0, 0, -rows % PANEL_ROWS))
            region.copy_(padded.view(region.shape))

    def _unpack(self, rows: Rows) -> dict[str, torch.Tensor]:
        """Each plane's stored integers, as (rows, entries)."""
        tables, found = _tables(self.scheme, self.data.device), {}
        for name in self.scheme.plane_shapes:
            if isinstance(rows, slice):
                part = self.view(rows)
                stored = part._region(name).flatten(0, 1)[part.first : part.first + part.rows]
            else:
                stored = self._region(name)[
                    (rows + self.first) // PANEL_ROWS, (rows + self.first) % PANEL_ROWS
                ]
            if name == "codes":
                stored = stored.reshape(len(stored), self.layout.units, 4 * self.layout.words)
                parts = (
                    (
                        stored.index_select(2, tables[f"bytes {bits}"]) >> tables[f"shifts {bits}"]
                        & (1 << bits) - 1
                    )
                    << low
                    for bits, low in self.layout.parts
                )
                found[name] = functools.reduce(torch.bitwise_or, parts).flatten(1)
            else:
                found[name] = _fields(stored, getattr(self.layout, name)).flatten(1)
        return found


def _records(plane: np.ndarray, factor: Factor) -> np.ndarray:
    """From a plane to uint8 (rows, records, bytes)."""
    fields = plane.reshape(len(plane), -1, factor.count).astype(np.uint32)
    records = sum(fields[..., index] << index * factor.bits for index in range(factor.count))
    return np.stack([records >> 8 * byte for byte in range(factor.record_bytes)], -1).astype(np.uint8)


def _fields(stored: torch.Tensor, factor: Factor) -> torch.Tensor:
    """The reverse, to int32 (rows, records, fields)."""
    records = sum(stored[..., byte].int() << 8 * byte for byte in range(factor.record_bytes))
    fields = [torch.as_tensor(records) >> index * factor.bits for index in range(factor.count)]
    return torch.stack(fields, -1) & (1 << factor.bits) - 1


def _values(scheme: Scheme, name: str) -> np.ndarray:
    """What each stored integer of a plane stands for."""
    if name.startswith("block"):
        return scale_values(scheme.scale_type, scheme.exponent if name == "block_scales" else 0)
    return np.array(getattr(scheme, name).values, np.float32)


@functools.cache
def _tables(scheme: Scheme, device: torch.device) -> dict[str, torch.Tensor]:
    """Each plane's values, and for each part of a code, where a unit keeps it."""
    tables = {name: _values(scheme, name) for name in scheme.plane_shapes}
    layout = layout_of(scheme, UNIT)
    for part in layout.parts:
        bits, at = part[0], np.array(code_bits(layout, part))
        tables |= {
            f"bytes {bits}": at // 8,
            f"shifts {bits}": at.astype(np.uint8) % 8,
            f"order {bits}": at.argsort(),
        }
    return {name: torch.tensor(table, device=device) for name, table in tables.items()}


def _peak(planes: Planes) -> float:
    """A bound on the finite weights' magnitude, from the scales alone."""

    def largest(name: str) -> float:
        if name not in planes.arrays:
            return float(name != "block_mins")
        values = _values(planes.scheme, name)
        if name.startswith("block"):
            values = values.take(planes[name])
        return float(np.abs(values).max(initial=0, where=np.isfinite(values)))

    scaled = largest("block_scales") * largest("group_scales") * largest("codes")
    return scaled + largest("block_mins") * largest("group_mins")
