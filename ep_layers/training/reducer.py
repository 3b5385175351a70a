"""Averages the experts' gradients over their replicas, beside DDP's backward pass.

Replicas may skip different layers. So, as with DDP's buckets, the parameters are reduced in one
fixed order: each as soon as it and those before it are ready, and the rest when the pass ends.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ep_layers import _torch_internals as internals
from ep_layers.modules.registry import ParameterHook, is_stand_in
from ep_layers.modules.sharding import experts_of


def eagerly(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch.compiler.disable, without importing the compiler."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return run


class GradientHooks(ParameterHook):
    """A forward pre-hook of one module of experts, which hooks its parameters' gradients."""

    def __init__(self, num_ep_ranks: int) -> None:
        self.replicas: dist.ProcessGroup | None = None
        self.reducer: Reducer | None = None
        self._num_ep_ranks = num_ep_ranks
        self._hooked = WeakIdKeyDictionary()

    def __deepcopy__(self, memo: dict[int, Any]) -> "GradientHooks":
        twin = copy.copy(self)
        twin._hooked, twin.reducer = WeakIdKeyDictionary(), None
        return twin

    def __call__(self, experts: nn.Module, args: object) -> None:
        if self.reducer is None and self.replicas is not None:  # no attached module was called
            Reducer(experts).begin_forward()
        # Here, not in prepare_ddp, so as to catch parameters that were replaced or thawed since.
        for parameter in experts.parameters():
            if (
                parameter.requires_grad
                and parameter not in self._hooked
                and not is_stand_in(parameter)
            ):
                self._hooked[parameter] = True
                parameter.register_hook(functools.partial(self._scale, id(parameter)))
                parameter.register_post_accumulate_grad_hook(self._accumulated)

    def _scale(self, key: int, grad: Tensor) -> Tensor:
        if self.replicas is not None and self.reducer is not None:
            self.reducer.before_accumulating(key)
        return grad / self._num_ep_ranks

    def _accumulated(self, parameter: Tensor) -> None:
        if self.reducer is not None:
            self.reducer.after_accumulating(parameter)


def hooks_of(experts: nn.Module) -> GradientHooks | None:
    """What prepare_ddp left on a module of experts."""
    hooks = internals.forward_pre_hooks(experts)
    return next((hook for hook in hooks if isinstance(hook, GradientHooks)), None)


class Reducer:
    """For all experts under one root. It refers to no module strongly, since they refer to it."""

    def __init__(self, root: nn.Module) -> None:
        self._ddp = weakref.ref(root) if isinstance(root, DistributedDataParallel) else lambda: None
        # Each module of experts, the last first, and its hooks if it is split.
        self._members = weakref.WeakKeyDictionary(
            {experts: hooks_of(experts) for experts in reversed(experts_of(root))}
        )
        self._forward_syncs = False  # the last forward pass was outside no_sync()
        self._probe: Tensor | None = None  # a dense parameter
        self._stamp = (0, 0)  # the identity and version of its gradient
        self._pass: _Pass | None = None

    def begin_forward(self) -> None:
        ddp = self._ddp()
        self._forward_syncs = ddp is None or ddp.require_backward_grad_sync
        self._pass = self._probe = None
        for experts, hooks in self._members.items():
            if hooks is not None:
                hooks.reducer = self
                experts.usage.replicas = [] if hooks.replicas is None else [hooks.replicas]
            if experts.usage.replicas:  # which may run a layer that this rank skips
                experts.usage.used = True

    def end_forward(self, output: object) -> None:
        """A pass that starts at the output ends with the whole backward, not with a nested one."""
        if any(experts.usage.replicas for experts in self._members):
            for tensor in internals.find_tensors(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._begin_backward)

    def before_accumulating(self, key: int) -> None:
        if self._pass is not None:
            self._pass.reopen(key)

    def after_accumulating(self, parameter: Tensor) -> None:
        self._begin_backward()
        # Ranks that skip different layers would order ours and DDP's all-reduces differently,
        # which can deadlock NCCL.
        ddp = self._ddp()
        if self._pass is not None and not (ddp is not None and ddp.find_unused_parameters):
            self._pass.advance(id(parameter))

    def _begin_backward(self, grad: Tensor | None = None) -> None:
        # A pipeline runs every forward under no_sync(), and leaves it only for the last backward.
        ddp = self._ddp()
        syncs = self._forward_syncs or ddp is None or ddp.require_backward_grad_sync
        if self._pass is None and syncs:
            self._pass = _Pass(
                (parameter, hooks.replicas)
                for experts, hooks in self._members.items()
                if hooks is not None and hooks.replicas is not None
                for parameter in reversed([*experts.parameters()])
                if parameter.requires_grad
            )
            internals.at_end_of_backward(self._end_backward)

    def _end_backward(self) -> None:
        ending, self._pass = self._pass, None
        if ending is not None:
            ending.finish()
        for experts in self._members:
            experts.usage.note_reduced()
        # DDP's own callback, which writes the averages, is already in the queue.
        internals.at_end_of_backward(self.note_gradients)

    def note_gradients(self) -> None:
        """The dense gradients are now the same on all ranks, unless a hook replaced DDP's mean."""
        if (
            (ddp := self._ddp()) is not None
            and not internals.ddp_has_comm_hook(ddp)
            and self._forward_syncs
        ):
            for parameter in reversed(internals.ddp_parameters(ddp)):
                if (grad := parameter.grad) is not None and not grad.is_sparse:
                    self._probe, self._stamp = parameter, (id(grad), internals.version_of(grad))
                    break

    def averaged_gradient(self) -> Tensor | None:
        """One dense gradient that was the same on all ranks."""
        return None if self._probe is None else self._probe.grad

    def gradients_changed(self) -> bool:
        """Whether code that we do not know has written to it since."""
        grad = self.averaged_gradient()
        return grad is not None and (id(grad), internals.version_of(grad)) != self._stamp


class _Pass:
    """One backward pass. Averaging what was averaged before changes nothing."""

    def __init__(self, parameters: Iterable[tuple[Tensor, dist.ProcessGroup]]) -> None:
        self._order = list(parameters)
        self._num_started = 0
        self._ready: set[int] = set()
        self._again: set[int] = set()
        self._works: dict[int, dist.Work] = {}

    def reopen(self, key: int) -> None:
        """Reentrant checkpoints around one layer accumulate more than once in a pass."""
        if key in self._works:
            self._works.pop(key).wait()
            self._again.add(key)

    def advance(self, key: int) -> None:
        self._ready.add(key)
        for parameter, group in self._order[self._num_started :]:
            if id(parameter) not in self._ready or parameter.grad is None:
                break
            self._start(parameter, group, parameter.grad)
            self._num_started += 1

    def finish(self) -> None:
        zeros: dict[int, Tensor] = {}
        for number, (parameter, group) in enumerate(self._order):
            if number >= self._num_started or id(parameter) in self._again:
                if (grad := parameter.grad) is None:
                    grad = zeros[number] = torch.zeros_like(parameter)
                self._start(parameter, group, grad)
        # A parameter that no replica has used keeps None, as under DDP.
        if self._order:
            used = torch.ones(len(self._order), device=self._order[0][0].device)
            if zeros:
                used[list(zeros)] = 0
            for group in dict.fromkeys(group for _, group in self._order):
                dist.all_reduce(used, group=group)
            counts = used.tolist() if zeros else []
            for number, grad in zeros.items():
                self._order[number][0].grad = grad if counts[number] else None
        for work in self._works.values():
            work.wait()

    def _start(self, parameter: Tensor, group: dist.ProcessGroup, grad: Tensor) -> None:
        grad.div_(group.size())
        self._works[id(parameter)] = dist.all_reduce(grad, group=group, async_op=True)


# Beside the modules, whose copies then get reducers of their own.
reducers: weakref.WeakKeyDictionary[nn.Module, Reducer] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def changing_alike() -> Iterator[None]:
    """Around a change to gradients that is the same on every rank."""
    unchanged = [
        reducer
        for reducer in reducers.values()
        if reducer.averaged_gradient() is not None and not reducer.gradients_changed()
    ]
    yield
    for reducer in unchanged:
        reducer.note_gradients()


def attach(root: nn.Module) -> None:
    """Reduce the experts under `root` together, in the backward passes of its calls."""
    reducers.pop(root, None)
    if _before_forward not in internals.forward_pre_hooks(root):
        root.register_forward_pre_hook(_before_forward)
        root.register_forward_hook(_after_forward)


def _reducer_for(root: nn.Module) -> Reducer | None:
    """None where the call is not the start of a pass, as when a checkpoint runs it again."""
    if not torch.is_grad_enabled() or internals.backward_pass_id() != -1:
        return None
    if root not in reducers:
        reducers[root] = Reducer(root)
    return reducers[root]


# Inside DDP these two do nothing, and the compiler can see that without a graph break.


def _before_forward(root: nn.Module, args: object) -> None:
    if internals.active_ddp() is None:
        _begin_forward(root)


def _after_forward(root: nn.Module, args: object, output: object) -> None:
    if internals.active_ddp() is None:
        _end_forward(root, output)


@eagerly
def _begin_forward(root: nn.Module) -> None:
    if (reducer := _reducer_for(root)) is not None:
        reducer.begin_forward()


@eagerly
def _end_forward(root: nn.Module, output: object) -> None:
    if (reducer := _reducer_for(root)) is not None:
        reducer.end_forward(output)
