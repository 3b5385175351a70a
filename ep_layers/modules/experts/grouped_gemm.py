"""Multiplies each expert's segment of rows by that expert's matrix, with PyTorch's own GEMMs."""

import functools
import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers.errors import InvalidInput

_MAX_GROUPS = 1023
_MAX_MASKED = 8192  # rows times local experts
ALIGNMENT = 8  # 16-bit elements in the 16 bytes that the kernels' strides and addresses need


class LoopedGemm:
    """One GEMM for each expert. The host must know where the segments end."""

    def __init__(self, ends: list[int]) -> None:
        self.ends = ends
        self.segments = list(itertools.starmap(slice, itertools.pairwise([0, *ends])))

    def rows(self, rows: Tensor, matrices: Tensor | Sequence[Tensor]) -> Tensor:
        """rows [N, in] × matrices [E/R, in, out] -> [N, out], with zeros past the last segment."""
        product = rows.new_empty(len(rows), matrices[0].shape[1])
        for expert, segment in enumerate(self.segments):
            if segment.stop > segment.start:
                torch.mm(rows[segment], matrices[expert], out=product[segment])
        if self.ends[-1] < len(rows):
            product[self.ends[-1] :] = 0
        return product

    def wgrad(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        """left [N, out], right [N, in] -> [E/R, out, in], with zeros for an empty segment.

        Given `total`, the product is added to that in place.
        """
        if total is not None:
            for expert, segment in enumerate(self.segments):
                if segment.stop > segment.start:
                    total[expert].addmm_(left[segment].mT, right[segment])
            return total
        product = left.new_empty(len(self.ends), left.shape[1], right.shape[1])
        for expert, segment in enumerate(self.segments):
            torch.mm(left[segment].mT, right[segment], out=product[expert])
        return product


class GroupedGemm:
    """grouped_mm with all rows row-major, the layout in which segments need no padding."""

    def __init__(self, offsets: Tensor, counts_cpu: Tensor | None) -> None:
        self.offsets = offsets
        self.counts_cpu = counts_cpu

    def rows(self, rows: Tensor, matrices: Tensor) -> Tensor:
        matrices = packed(matrices.mT).mT if matrices.stride(1) == 1 else packed(matrices)
        product = F.grouped_mm(packed(rows), matrices, offs=self.offsets)
        if torch.is_anomaly_enabled():
            clear_spare_rows(product, self.offsets)
        return product

    def wgrad(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        product = F.grouped_mm(packed(left).mT, packed(right), offs=self.offsets)
        if self.counts_cpu is None or 0 in self.counts_cpu.tolist():
            # On some GPUs the kernel leaves garbage for a segment of no rows.
            empty = self.offsets == F.pad(self.offsets[:-1], (1, 0))
            product.masked_fill_(empty[:, None, None], 0)
        return product if total is None else total.add_(product)


class MaskedGemm:
    """Every expert takes every row, and each row keeps its own result. The host never waits."""

    def __init__(self, offsets: Tensor, num_rows: int) -> None:
        self.count = len(offsets)
        places = torch.arange(num_rows, dtype=offsets.dtype, device=offsets.device)
        # A row past the last segment gets `count`.
        self.owners = torch.searchsorted(offsets, places, right=True)[:, None]

    def rows(self, rows: Tensor, matrices: Tensor) -> Tensor:
        products = torch.bmm(rows.expand(self.count, -1, -1), matrices)
        index = self.owners.clamp(max=self.count - 1).expand(1, -1, matrices.shape[2])
        return torch.where(self.owners < self.count, products.gather(0, index)[0], 0)

    def wgrad(self, left: Tensor, right: Tensor, total: Tensor | None = None) -> Tensor:
        own = self.owners == torch.arange(self.count, device=left.device)[:, None, None]
        # Both sides are masked, since 0 * NaN would spread one row's NaN to every expert.
        factors = torch.where(own, left, 0).mT, torch.where(own, right, 0)
        return torch.bmm(*factors) if total is None else total.baddbmm_(*factors)


Gemm = LoopedGemm | GroupedGemm | MaskedGemm


def library_gemm(
    rows: Tensor, width: int, offsets: Tensor, counts_cpu: Tensor | None, may_group: bool = True
) -> Gemm:
    """The GEMM for experts of this `width` on `rows`, whose segments end at `offsets`."""
    if may_group and fits_grouped_kernel(rows, width, offsets):
        return GroupedGemm(offsets, counts_cpu)
    if counts_cpu is not None and sum(counts := counts_cpu.tolist()) == len(rows):  # no padding
        return LoopedGemm(list(itertools.accumulate(counts)))
    if not len(rows):
        return LoopedGemm([0] * len(offsets))
    if _waiting_is_costly(rows) and len(rows) * len(offsets) <= _MAX_MASKED:
        return MaskedGemm(offsets, len(rows))
    if rows.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InvalidInput(
            f"{len(offsets)} local experts on {len(rows)} {rows.dtype} rows of size "
            f"{rows.shape[1]} read their counts on the host, which a CUDA graph cannot do; keep "
            f"rows times local experts at most {_MAX_MASKED}, or use bfloat16, compute capability "
            f"9 or 10, widths that are multiples of {ALIGNMENT} and at most {_MAX_GROUPS} experts "
            "per rank"
        )
    return LoopedGemm(offsets.tolist())


def write_product(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    """Store left × right in `out`, or add it. For a wider `out` the sums are not rounded first."""
    if out.dtype == left.dtype or not out.is_cuda:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(adds))
    elif left.shape[1]:
        product = torch.mm(left, right, out_dtype=out.dtype)
        out.add_(product) if adds else out.copy_(product)
    elif not adds:
        out.zero_()


def _waiting_is_costly(rows: Tensor) -> bool:
    return rows.is_cuda


def fits_grouped_kernel(rows: Tensor, width: int, offsets: Tensor) -> bool:
    if not _has_grouped_kernel(rows):
        return False
    # A tensor of no rows has no address to give the kernel. The loop then builds the same
    # gradients, so ranks need not agree on the choice.
    num_rows, hidden_size = rows.shape
    aligned = hidden_size % ALIGNMENT == 0 and width % ALIGNMENT == 0
    return aligned and num_rows > 0 and len(offsets) <= _MAX_GROUPS


def _has_grouped_kernel(rows: Tensor) -> bool:
    """Elsewhere grouped_mm is itself a loop, which waits for the host in every GEMM."""
    return rows.dtype == torch.bfloat16 and capability(rows.device) in (9, 10)


@functools.cache
def capability(device: torch.device) -> int:
    """The major compute capability of an NVIDIA GPU, and 0 for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    return torch.cuda.get_device_capability(device)[0]


def clear_spare_rows(rows: Tensor, offsets: Tensor) -> None:
    """Nothing sums over the rows past the last segment, but anomaly detection reads them."""
    spare = torch.arange(len(rows), device=rows.device) >= offsets[-1]
    rows.masked_fill_(spare[:, None] if rows.dim() > 1 else spare, 0)


def packed(tensor: Tensor) -> Tensor:
    """The same values, row-major and starting at a multiple of 16 bytes."""
    if tensor.is_contiguous() and not tensor.storage_offset() % ALIGNMENT and 1 not in tensor.shape:
        return tensor
    # Going through one dimension also resets the stride of a dimension of size 1.
    flat = tensor.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() % ALIGNMENT else flat).view(tensor.shape)
