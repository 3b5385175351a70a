"""Says once what ep_layers is using, and raises its errors before each optimizer step."""

import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ep_layers import _torch_internals as internals
from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import EPError
from ep_layers.training.exchange import share_error

_STORE_KEY = "ep_layers/megatron/summary"

_watched: "weakref.WeakValueDictionary[int, Dispatcher]" = weakref.WeakValueDictionary()
_announced = False
_stepping = False
_on_every_rank = False


def watch(dispatcher: Dispatcher, more: str) -> None:
    """Takes note of a Dispatcher that has made its first call. `more` ends the line in the log."""
    global _announced
    _watched[id(dispatcher)] = dispatcher
    if _announced:
        return
    _announced = True
    summary = (
        f"ep_layers: MoE tokens move by the {dispatcher.transport} transport among "
        f"{dispatcher.num_ranks} ranks, with {dispatcher.num_sms or 0} SMs and a window of "
        f"{(dispatcher.window_bytes or 0) / 2**20:.1f} MiB{more}"
    )
    if dist.get_rank() == 0:
        print(summary, flush=True)
    elif dispatcher.rank == 0:
        internals.default_store().set(_STORE_KEY, summary)


def _announce_for_others() -> None:
    """Rank 0 may hold dense layers alone. Then it prints what another pipeline stage left."""
    global _announced
    _announced = True
    if (
        dist.is_initialized()
        and dist.get_rank() == 0
        and internals.default_store().check([_STORE_KEY])
    ):
        print(internals.default_store().get(_STORE_KEY).decode(), flush=True)


def check() -> None:
    """Raises, on every rank that steps, what any transfer has reported since the last check."""
    if not _announced:
        _announce_for_others()
    error = None
    try:
        _check_this_rank()
    except EPError as found:
        error = found
    if error := share_error(_sharing_gradients(), error):
        raise error


def _check_this_rank() -> None:
    # The Dispatchers of one group share their pending error.
    for dispatcher in {id(each.group): each for each in _watched.values()}.values():
        if dispatcher.group in internals.group_ranks():  # or it is an earlier model's
            dispatcher.check()


def _sharing_gradients() -> list[dist.ProcessGroup]:
    """The groups that an error passes through, to reach the replicas and the other stages."""
    from megatron.core import parallel_state

    if not parallel_state.model_parallel_is_initialized():
        return []
    groups = [parallel_state.get_expert_data_parallel_group()]
    if _on_every_rank:
        groups.append(parallel_state.get_pipeline_model_parallel_group())
    return [group for group in groups if group.size() > 1]


def expect_on_every_rank() -> None:
    """Pipeline stages with only dense layers check before their steps too."""
    global _on_every_rank
    _on_every_rank = True


def _checked(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def check_then_step(*args: Any, **kwargs: Any) -> Any:
        global _stepping
        # Optimizers nest, and an inner one may be running inside a graph capture.
        if _stepping:
            return step(*args, **kwargs)
        check()
        _stepping = True
        try:
            return step(*args, **kwargs)
        finally:
            _stepping = False

    return check_then_step


def _subclasses(base: Any) -> Iterator[Any]:
    for child in base.__subclasses__():
        yield child
        yield from _subclasses(child)


@functools.cache
def check_before_optimizer_steps() -> None:
    """Wraps the `step` of Megatron's optimizers, ahead of clipping and the test for overflow."""
    from megatron.core.optimizer.optimizer import MegatronOptimizer

    for optimizer in set(_subclasses(MegatronOptimizer)):
        if "step" in vars(optimizer):
            optimizer.step = _checked(optimizer.step)
    # Where Megatron can replay the step from a CUDA graph, only this wrapper runs.
    with suppress(ModuleNotFoundError):
        graphs = importlib.import_module("megatron.core.optimizer.optimizer_cuda_graph")
        wrapper = graphs.OptimizerCudaGraphWrapper
        wrapper.__call__ = _checked(wrapper.__call__)


@functools.cache
def check_before_rejections() -> None:
    """A failed transfer gives NaN, on which Megatron would stop before any optimizer steps."""
    from megatron.core.rerun_state_machine import RerunStateMachine

    validate = RerunStateMachine.validate_result

    @functools.wraps(validate)
    def validate_and_explain(
        machine: Any, result: Any, rejection_func: Callable[[Any], bool], *args: Any, **kwargs: Any
    ) -> None:
        def rejects(value: Any) -> bool:
            if rejected := rejection_func(value):
                _check_this_rank()
            return rejected

        validate(machine, result, rejects, *args, **kwargs)

    RerunStateMachine.validate_result = validate_and_explain
