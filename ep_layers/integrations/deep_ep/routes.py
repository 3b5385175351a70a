"""The index work around the Buffers' transfers: one kernel for each step, or PyTorch without them.

Where a token has one row on each of its ranks, its routes travel as a row of 4-byte words: K ids,
K weights, its rank, its number there, S scales, and zeros up to a multiple of 16 bytes.

A tally counts what has arrived: the routes to each local expert [L], the running sum of those
counts once aligned [L], the running sum of the tokens from each rank [R], and a word of scratch.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers import kernels
from ep_layers.plan import Dispatched
from ep_layers.transport.header import NONE
from ep_layers.transport.peer.inflight import address, packed


class Place(NamedTuple):
    """This rank's share of the experts."""

    num_local: int
    num_ranks: int
    rank: int


class Packed(NamedTuple):
    firsts: Tensor  # [T, K]: the first expert of each of a token's ranks once. Bad ids stay.
    words: Tensor  # [T, W], as float32, which a Dispatcher carries


class Tally(NamedTuple):
    words: Tensor
    alignment: int
    totals: Tensor | None  # [L] int32, to which the counts are added

    def parts(self, place: Place) -> tuple[Tensor, ...]:
        return self.words.split((place.num_local, place.num_local, place.num_ranks, 1))[:3]


class Unpacked(NamedTuple):
    """For `unpack` to fill. A row that is no token's gets no routes, and zeros."""

    ids: Tensor  # [N, K] local ids, or -1
    weights: Tensor | None  # [N, K], and 0 for routes to other ranks
    scales: Tensor | None  # [N, S], with any strides


def new_empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """As like.new_empty, for one or two dimensions, at a fraction of its cost to the host."""
    if like.is_cuda and like.get_device() == internals.current_device():
        strides = (shape[1] or 1, 1) if len(shape) > 1 else (1,)
        return internals.empty_strided_cuda(shape, strides, dtype)
    return torch.empty(shape, dtype=dtype, device=like.device)


def new_tally(place: Place, like: Tensor, alignment: int, totals: Tensor | None) -> Tally:
    size = 2 * place.num_local + place.num_ranks + 1
    return Tally(new_empty(like, (size,), torch.int32), alignment, totals)


def count(place: Place, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens for each rank and the routes for each expert [R + E], and `in_rank` [T, R]."""
    num_local, num_ranks, _ = place
    if _has_kernels(ids.device):
        counts = new_empty(ids, (num_ranks * (1 + num_local),), torch.int32)
        in_rank, ids = new_empty(ids, (ids.shape[0], num_ranks), torch.bool), packed(ids)
        kernels.extension().count_routes(
            _sizes(place, ids), _ids(ids), counts.data_ptr(), in_rank.data_ptr(), *_stream(ids)
        )
        return counts, in_rank
    bins = ids.long().clamp(NONE, num_ranks * num_local) + 1  # 0 is no route, and the last a bad id
    per_expert = _histogram(bins, num_ranks * num_local + 2)[1:-1]
    in_rank = bins.new_zeros(len(bins), num_ranks + 2, dtype=torch.bool)
    in_rank = in_rank.scatter_(1, (bins + num_local - 1) // num_local, True)[:, 1:-1].contiguous()
    return torch.cat([in_rank.sum(0, dtype=torch.int32), per_expert]), in_rank


def sum_over_ranks(place: Place, counts: Tensor, totals: Tensor) -> Tensor:
    """From every rank's counts [R, R + E], the running sums of the tokens for each rank [R, R].

    The routes to each local expert go to `totals` [L], which is on the CPU, and pinned if the
    counts are on a GPU. It is filled in the order of the stream.
    """
    num_local, num_ranks, rank = place
    if _has_kernels(counts.device):
        counts, prefix = packed(counts), new_empty(counts, (num_ranks, num_ranks), torch.int32)
        pointers = counts.data_ptr(), prefix.data_ptr(), totals.data_ptr()
        kernels.extension().sum_over_ranks(*place, *pointers, *_stream(counts))
        return prefix
    own = counts.narrow(1, num_ranks + rank * num_local, num_local)
    totals.copy_(own.sum(0, dtype=torch.int32), non_blocking=True)
    return counts[:, :num_ranks].cumsum(0, dtype=torch.int32)


def pack(
    place: Place, ids: Tensor, weights: Tensor | None, scales: Tensor | None, tally: Tally | None
) -> Packed:
    """It also clears the tally, for `unpack`."""
    num_tokens, top_k = ids.shape
    num_used = 2 * top_k + 2 + (0 if scales is None else scales.shape[1])
    num_words = num_used + -num_used % 4
    if _has_kernels(ids.device):
        ids, weights = packed(ids), None if weights is None else packed(weights)
        scales = scales if scales is None or type(scales) is Tensor else packed(scales)
        firsts = new_empty(ids, (num_tokens, top_k), ids.dtype)
        words = new_empty(ids, (num_tokens, num_words), torch.float32)
        kernels.extension().pack_routes(
            _sizes(place, ids, scales, num_words),
            _ids(ids),
            address(weights),
            _scales(scales),
            _ids(firsts),
            words.data_ptr(),
            0 if tally is None else tally.words.data_ptr(),
            *_stream(ids),
        )
        return Packed(firsts, words)
    # Keeping the last route to a rank makes combine add its terms in DeepEP's order.
    firsts = ids - ids % place.num_local
    repeats = (firsts[:, :, None] == firsts[:, None, :]).triu_(1).any(2)
    is_bad = (ids < 0) | (ids >= place.num_ranks * place.num_local)
    numbers = torch.arange(num_tokens, dtype=torch.int32, device=ids.device)[:, None]
    parts = [
        ids.int(),
        torch.zeros_like(ids, dtype=torch.int32) if weights is None else weights.view(torch.int32),
        torch.full_like(numbers, place.rank),
        numbers,
        *([] if scales is None else [scales.view(torch.int32)]),
    ]
    words = F.pad(torch.cat(parts, dim=1), (0, num_words - num_used)).view(torch.float32)
    return Packed(torch.where(is_bad, ids, firsts.masked_fill_(repeats, NONE)), words)


def unpack(place: Place, words: Tensor, ends: Tensor, out: Unpacked, tally: Tally | None) -> None:
    """The last of `ends`, which are int32, says how many of the rows of `words` are tokens."""
    if _has_kernels(words.device):
        words = packed(words)
        kernels.extension().unpack_routes(
            _sizes(place, out.ids, out.scales, words.shape[1]),
            words.data_ptr(),
            ends.data_ptr() + 4 * ends.stride(0) * (ends.numel() - 1),
            _ids(out.ids),
            address(out.weights),
            _scales(out.scales),
            0 if tally is None else tally.words.data_ptr(),
            1 if tally is None else tally.alignment,
            0 if tally is None else address(tally.totals),
            *_stream(words),
        )
        return
    top_k, num_local, words = out.ids.shape[1], place.num_local, words.view(torch.int32)
    is_spare = (torch.arange(len(words), device=words.device) >= ends[-1])[:, None]
    ids = words[:, :top_k] - place.rank * num_local
    elsewhere = (ids < 0) | (ids >= num_local) | is_spare
    out.ids.copy_(ids.masked_fill_(elsewhere, NONE))
    if out.weights is not None:
        out.weights.view(torch.int32).copy_(words[:, top_k : 2 * top_k].masked_fill(elsewhere, 0))
    if out.scales is not None:
        scales = words[:, 2 * top_k + 2 :][:, : out.scales.shape[1]]
        out.scales.view(torch.int32).copy_(scales.masked_fill(is_spare, 0))
    if tally is not None:
        counts, expert_ends, rank_ends = tally.parts(place)
        counts.copy_(_histogram(ids + 1, num_local + 1)[1:])
        expert_ends.copy_((counts + -counts % tally.alignment).cumsum(0))
        rank_ends.copy_(running_sum_by_rank(sources_of(words, ends, top_k)[:, 0], place.num_ranks))
        if tally.totals is not None:
            tally.totals.add_(counts)


def sources_of(words: Tensor, ends: Tensor, top_k: int) -> Tensor:
    """Each row's source rank and token [N, 2], or -1 in both."""
    is_spare = (torch.arange(len(words), device=words.device) >= ends[-1])[:, None]
    return words.view(torch.int32)[:, 2 * top_k : 2 * top_k + 2].masked_fill(is_spare, NONE)


def running_sum_by_rank(ranks: Tensor, num_ranks: int) -> Tensor:
    return _histogram(ranks + 1, num_ranks + 1)[1:].cumsum(0, dtype=torch.int32)


def segment_ends(got: Dispatched, alignment: int, totals: Tensor | None) -> Tensor:
    """Where each local expert's rows end, without padding. The counts are added to `totals`."""
    counts, offsets = got.tokens_per_expert, got.offsets
    if alignment == 1 and totals is None:
        return offsets
    if _has_kernels(offsets.device):
        counts, offsets = packed(counts), packed(offsets)
        ends = torch.empty_like(offsets)
        pointers = counts.data_ptr(), offsets.data_ptr(), ends.data_ptr(), address(totals)
        kernels.extension().find_ends(len(ends), *pointers, *_stream(ends))
        return ends
    if totals is not None:
        totals.add_(counts)
    return (offsets - -counts % alignment).int()


def _histogram(bins: Tensor, size: int) -> Tensor:
    """As bincount, with no CPU-GPU synchronization."""
    counts = bins.new_zeros(size, dtype=torch.int32)
    return counts.index_add_(0, bins.flatten(), counts.new_ones(1).expand(bins.numel()))


@functools.cache
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and kernels.load(device) is None


def _sizes(
    place: Place, ids: Tensor, scales: Tensor | None = None, num_words: int = 0
) -> tuple[int, int, int, int, int, int, int]:
    num_rows, top_k = ids.shape
    return num_rows, top_k, 0 if scales is None else scales.shape[1], num_words, *place


def _ids(ids: Tensor) -> tuple[int, bool]:
    return ids.data_ptr(), ids.dtype == torch.int64


def _scales(scales: Tensor | None) -> tuple[int, int, int]:
    return (0, 0, 0) if scales is None else (scales.data_ptr(), scales.stride(0), scales.stride(1))


def _stream(tensor: Tensor) -> tuple[int, int]:
    return (device := tensor.get_device()), internals.raw_stream(device)
