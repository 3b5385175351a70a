"""The experts' matrices of one projection, where they are not one tensor."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals

_UNIT = 16  # bytes
_MAX_CACHED = 4096

# By layout and then by stream. A table is used on the stream that filled it, or in a graph.
_tables: dict[tuple[object, ...], dict[int, Tensor]] = {}
_captured: dict[int, Tensor] = {}  # a graph may read these at any time


class Stack:
    """Matrices in the experts' order, from tensors [rows, columns] or [n, rows, columns]."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors
        self.counts = [part.shape[0] if part.dim() == 3 else 1 for part in tensors]
        self.shape = torch.Size([sum(self.counts), *tensors[0].shape[-2:]])
        self.dtype = tensors[0].dtype
        self._table: Tensor | None = None

    @property
    def lowest(self) -> Tensor:
        """The tensor with the lowest address."""
        return min(self.tensors, key=Tensor.data_ptr)

    @property
    def is_packed(self) -> bool:
        """Whether the kernels can use the tensors where they are."""
        return all(part.is_contiguous() and not part.data_ptr() % _UNIT for part in self.tensors)

    def unbind(self) -> list[Tensor]:
        return [one for part in self.tensors for one in (part if part.dim() == 3 else [part])]

    def joined(self) -> Tensor:
        """As one tensor, which is a copy if there are several."""
        parts = [part if part.dim() == 3 else part[None] for part in self.tensors]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def split(self, whole: Tensor) -> list[Tensor]:
        """Views of a tensor of this stack's shape, in the shapes of its tensors."""
        parts = zip(whole.split(self.counts), self.tensors, strict=True)
        return [view if like.dim() == 3 else view[0] for view, like in parts]

    def table(self) -> Tensor | None:
        """Each matrix's distance from `lowest` in 16 bytes, or None if there is only one tensor.

        The device fills it, so the host never waits, and a graph can capture a new one.
        """
        if self._table is None and len(self.tensors) > 1:
            self._table = self._find_table()
        return self._table

    def _find_table(self) -> Tensor:
        addresses = [part.data_ptr() for part in self.tensors]
        lowest, device = min(addresses), self.tensors[0].device
        starts = [(address - lowest) // _UNIT for address in addresses]
        size = self.shape[1] * self.shape[2] * self.dtype.itemsize // _UNIT
        key = device, size, *starts, *self.counts
        on_gpu, known = device.type == "cuda", _tables.get(key, {})
        if on_gpu and torch.cuda.is_current_stream_capturing():
            for table in known.values():
                return _captured.setdefault(id(table), table)
            return self._new_table(starts, size)  # it has no values until the graph runs
        stream = internals.raw_stream(device.index) if on_gpu else 0
        if stream not in known:
            known[stream] = self._new_table(starts, size)
            _tables[key] = known
            if len(_tables) > _MAX_CACHED:
                _tables.pop(next(iter(_tables)), None)
        return known[stream]

    def _new_table(self, starts: list[int], size: int) -> Tensor:
        """One launch fills each run of equal steps, so a common buffer's tensors take few."""
        runs: list[range] = []
        for start, count in zip(starts, self.counts, strict=True):
            for value in range(start, start + count * size, size):
                step = value - runs[-1][-1] if runs else 0
                if step and (len(runs[-1]) == 1 or step == runs[-1].step):
                    runs[-1] = range(runs[-1].start, value + step, step)
                else:
                    runs.append(range(value, value + 1))
        table = self.tensors[0].new_empty(self.shape[0], dtype=torch.int64)
        for run, out in zip(runs, table.split([*map(len, runs)]), strict=True):
            torch.arange(run.start, run.stop, run.step, out=out)
        return table


def located(matrices: Tensor | Stack) -> tuple[Tensor, Tensor | None]:
    """The tensor with the lowest address, and the table."""
    return (matrices.lowest, matrices.table()) if isinstance(matrices, Stack) else (matrices, None)


@contextlib.contextmanager
def write_packed(out: Tensor | Stack) -> Iterator[tuple[Tensor, Tensor | None]]:
    """`located` for a kernel's result. What is not packed is written through a copy."""
    if not isinstance(out, Stack) or out.is_packed:
        yield located(out)
        return
    whole = out.joined().clone(memory_format=torch.contiguous_format)
    yield whole, None
    for part, values in zip(out.tensors, out.split(whole), strict=True):
        part.copy_(values)
