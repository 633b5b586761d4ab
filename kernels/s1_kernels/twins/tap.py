"""What a tap does with the rows that it sees. Like its kernel, it writes to bare addresses."""

import ctypes

import torch
from torch import Tensor

from s1_kernels.tables import NO_PLACE, ROW_SETS, Tap


def tap_rows(x: Tensor, tap: Tap, dtype: torch.dtype) -> None:
    """Gives each row of the fp32 `x` to every output of every set that has a place for it."""
    all_places = tap.places[: len(x)] if tap.rows is None else tap.places[tap.rows]
    outputs = tap.site[1:].view(ROW_SETS, -1).tolist()
    for places, (rounded, exact, statistics) in zip(all_places.T, outputs, strict=True):
        is_chosen = places != NO_PLACE
        if not is_chosen.any():
            continue
        rows, places = x[is_chosen], places[is_chosen]
        if rounded:
            _write(rounded, places, rows.to(dtype))
        if exact:
            _write(exact, places, rows)
        if statistics:
            finite, count = rows.nan_to_num(0, 0, 0), (~rows.isfinite()).sum(1)
            columns = finite.square().sum(1), finite.abs().amax(1), count.float()
            _write(statistics, places, torch.stack(columns, dim=1))


def _write(address: int, places: Tensor, rows: Tensor) -> None:
    memory = (ctypes.c_char * (rows[0].nbytes * (int(places.max()) + 1))).from_address(address)
    torch.frombuffer(memory, dtype=rows.dtype).view(-1, rows.shape[1])[places] = rows
