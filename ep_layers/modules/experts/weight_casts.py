"""How long the FP8 copy of a weight lives.

Nothing tells the host that a weight is unchanged. A write through `.data`, into a flat buffer or by
a CUDA graph moves no version counter, and a checksum would cost half as much as the cast. So every
pass casts anew, and drops its copy, except between `WeightCasts.open` and `close`, where the caller
has promised not to change the weights. What can be seen of a broken promise is still acted on.
"""

import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ep_layers import _torch_internals as internals
from ep_layers.kernels.experts.fp8 import Fp8Matrices
from ep_layers.transport.peer.inflight import current_stream

# Makes one projection's plain copy, its transposed one, or both.
Cast = Callable[[bool, bool], tuple[Fp8Matrices | None, Fp8Matrices | None]]

_SAMPLE = 1024  # the elements that stand for a projection


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _identity(tensors: Sequence[Tensor]) -> list[object]:
    return [
        (t.data_ptr(), t.shape, t.stride(), t.dtype, t.is_inference() or internals.version_of(t))
        for t in tensors
    ]


def _sample(weight: Tensor) -> Tensor:
    """Bytes from every matrix's first row, so that a NaN equals itself."""
    rows = weight[..., 0, : -(-_SAMPLE * weight.shape[-2:].numel() // weight.numel())]
    return rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)


class _Copies:
    """One projection's. It holds the weights, so that no others can come to have their address."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self.weights, self.identity = list(weights), _identity(weights)
        self.sample = _sample(weights[0])
        self._made: dict[bool, tuple[Fp8Matrices, torch.cuda.Stream | None, torch.Event | None]]
        self._made = {}

    def get(self, cast: Cast, transposed: bool, has_backward: bool) -> Fp8Matrices:
        device = self.sample.device
        now = current_stream(device) if device.type == "cuda" else None
        if transposed not in self._made:
            pair = cast(not transposed, transposed or (has_backward and True not in self._made))
            done = None if now is None else now.record_event()
            for orientation, copy in zip((False, True), pair, strict=True):
                if copy is not None:
                    self._made[orientation] = copy, now, done
        copy, stream, done = self._made[transposed]
        if now is not None and now is not stream:
            now.wait_event(done)  # type: ignore[arg-type]
            for part in copy:
                if isinstance(part, Tensor):
                    part.record_stream(now)
        return copy


class WeightCasts:
    """The copies of one module's experts."""

    def __init__(self, owner: nn.Module) -> None:
        self._owner = weakref.ref(owner)
        self._opened: list[bool] = []  # for each `open`, whether a graph was being captured
        self._copies: dict[str, _Copies] = {}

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

    def close(self) -> list[Tensor]:
        """Returns as `drop` does, if this was the outermost."""
        self._opened.pop()
        return [] if self._opened else self.drop()

    def drop(self) -> list[Tensor]:
        """Returns flags, on the weights' device, that are set if a copy had gone stale unseen."""
        held, self._copies = self._copies.values(), {}
        return [
            (_sample(each.weights[0]) != each.sample).any()
            for each in held
            if not _is_capturing() and _identity(each.weights) == each.identity
        ]

    def copies_of(self, name: str, weights: Sequence[Tensor]) -> _Copies:
        copies = self._copies.get(name)
        if copies is None or copies.identity != _identity(weights):
            copies = self._copies[name] = _Copies([weight.detach() for weight in weights])
        return copies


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
        self._shared: dict[tuple[str, bool], tuple[Fp8Matrices, int, int]] = {}

    def get(
        self, name: str, weights: Sequence[Tensor], cast: Cast, transposed: bool
    ) -> Fp8Matrices:
        """The copy of a projection whose tensors are `weights`."""
        if self._kept is not None and self._kept.is_open:
            return self._kept.copies_of(name, weights).get(cast, transposed, self._has_backward)
        this_pass = internals.backward_pass_id()
        copy, readers, its_pass = self._shared.pop((name, transposed), (None, 0, None))
        if copy is None or its_pass != this_pass:
            copy, readers = cast(not transposed, transposed)[transposed], self._num_readers
        assert copy is not None
        if readers > 1:
            self._shared[name, transposed] = copy, readers - 1, this_pass
        return copy
