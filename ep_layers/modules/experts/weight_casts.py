"""How long the FP8 copy of a weight lives.

Nothing tells the host that a weight is unchanged. A write through `.data`, into a flat buffer or by
a CUDA graph moves no version counter, and a checksum would cost half as much as the cast. So every
pass casts anew, and drops its copy, except between `WeightCasts.open` and `close`, where the caller
has promised not to change the weights. What can be seen of a broken promise is still acted on.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.kernels.experts.fp8 import Fp8Matrices
from ep_layers.modules.experts.weight_samples import Sample, sample_of
from ep_layers.transport.peer.inflight import current_stream


class Projections(NamedTuple):
    up: Fp8Matrices
    down: Fp8Matrices


# Makes the plain copies, the transposed ones, or both.
Cast = Callable[[bool, bool], Sequence[Projections | None]]


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _identity(tensors: Sequence[Tensor]) -> list[object]:
    return [
        (t.data_ptr(), t.shape, t.stride(), t.dtype, t.is_inference() or internals.version_of(t))
        for t in tensors
    ]


class _Copies:
    """It holds the weights, so that no others can come to have their address."""

    def __init__(self, up: Sequence[Tensor], down: Sequence[Tensor]) -> None:
        self._weights = [weight.detach() for weight in (*up, *down)]
        self.identity = _identity(self._weights)
        # A graph's passes have not run by the time that anyone asks.
        self.sample = None if _is_capturing() else sample_of(self._weights[0], self._weights[-1])
        self._made: dict[bool, tuple[Projections, torch.cuda.Stream | None, torch.Event | None]]
        self._made = {}

    def get(self, cast: Cast, transposed: bool, has_backward: bool) -> Projections:
        device = self._weights[0].device
        now = current_stream(device) if device.type == "cuda" else None
        for _, stream, done in self._made.values():  # the sample is older than any of them
            if now is not None and now is not stream:
                now.wait_event(done)  # type: ignore[arg-type]
        # A forward pass that casts for itself compares too: its backward reads the older copies.
        if self._made and not transposed and self.sample is not None:
            self.sample.compare()
        if transposed not in self._made:
            pair = cast(not transposed, transposed or (has_backward and True not in self._made))
            done = None if now is None else now.record_event()
            for orientation, made in zip((False, True), pair, strict=True):
                if made is not None:
                    self._made[orientation] = made, now, done
        copies, stream, _ = self._made[transposed]
        if now is not None and now is not stream:
            for part in *copies.up, *copies.down:
                if isinstance(part, Tensor):
                    part.record_stream(now)
        return copies


class WeightCasts:
    """The copies of one module's experts."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = weakref.ref(owner)
        self._opened: list[bool] = []  # for each `open`, whether a graph was being captured
        self._copies: _Copies | None = None
        self._unread: list[Sample] = []  # of dropped copies. A kernel may still write their flags.
        self._was_stale = False

    @property
    def is_sharded(self) -> bool:
        """FSDP frees the weights after each pass, which a copy must not outlive."""
        return bool(getattr(self._owner(), internals.FSDP_MARK, False))

    @property
    def is_open(self) -> bool:
        """A graph must hold the casts that it reads, and has not run those that it holds."""
        return bool(self._opened) and self._opened[0] == _is_capturing() and not self.is_sharded

    def open(self) -> None:
        self._opened.append(_is_capturing())

    def close(self) -> bool:
        """Returns as `drop` does, if this was the outermost."""
        self._opened.pop()
        return not self._opened and self.drop()

    def drop(self) -> bool:
        """Whether a forward pass has found copies that had gone stale unseen.

        It waits for the GPU to begin the last such pass. A capture leaves that to the next call.
        """
        held, self._copies = self._copies, None
        if held is not None and held.sample is not None:
            self._unread.append(held.sample)
        flags, self._was_stale = [self._was_stale], False
        if self._unread and not _is_capturing():
            flags += [sample.has_differed() for sample in self._unread]
            self._unread.clear()
        return any(flags)

    def copies_of(self, up: Sequence[Tensor], down: Sequence[Tensor]) -> _Copies:
        if self._copies is None or self._copies.identity != _identity([*up, *down]):
            self._was_stale = self.drop()
            self._copies = _Copies(up, down)
        return self._copies


_by_owner: weakref.WeakKeyDictionary[nn.Module, WeightCasts] = weakref.WeakKeyDictionary()


def casts_of(owner: nn.Module) -> WeightCasts:
    """For the module that has the experts' parameters."""
    if (casts := _by_owner.get(owner)) is None:
        casts = _by_owner[owner] = WeightCasts(owner)
    return casts


class CallCasts:
    """The copies that one call reads. Its chunks share each, and the last to read it drops it."""

    def __init__(self, kept: WeightCasts | None, num_chunks: int) -> None:
        self._kept, self._has_backward = kept, torch.is_grad_enabled()
        self._num_readers = 1 if kept is None or kept.is_sharded else num_chunks
        self._shared: dict[bool, tuple[Projections, int, int]] = {}

    def get(
        self, up: Sequence[Tensor], down: Sequence[Tensor], cast: Cast, transposed: bool
    ) -> Projections:
        """The copies of the projections that have these tensors."""
        if self._kept is not None and self._kept.is_open:
            return self._kept.copies_of(up, down).get(cast, transposed, self._has_backward)
        this_pass = internals.backward_pass_id()
        copies, readers, its_pass = self._shared.pop(transposed, (None, 0, None))
        if copies is None or its_pass != this_pass:
            copies, readers = cast(not transposed, transposed)[transposed], self._num_readers
        assert copies is not None
        if readers > 1:
            self._shared[transposed] = copies, readers - 1, this_pass
        return copies
