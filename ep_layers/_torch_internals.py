"""Every private name of PyTorch that the package uses. tests/test_torch_internals.py tries them.

What only torch.compile or selective checkpointing needs is looked up when it is first used.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d as c10d
from torch.distributed._composable_state import _module_state_mapping
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer
from torch.utils._pytree import tree_map as tree_map
from torch.utils.checkpoint import _StopRecomputationError

# Tensors and autograd

backward_pass_id = torch._C._current_graph_task_id  # -1 outside a backward pass
backward_will_run = torch._C._will_engine_execute_node
at_end_of_backward = torch.autograd.Variable._execution_engine.queue_callback
foreach_norm, foreach_mul_ = torch._foreach_norm, torch._foreach_mul_
unsafe_view = torch.ops.aten._unsafe_view
StopRecomputation = _StopRecomputationError


def version_of(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


# The GPU and the profiler. A CPU build lacks the first two, and never calls them.

raw_stream: Callable[[int], int] = vars(torch._C).get("_cuda_getCurrentRawStream", NotImplemented)
current_device: Callable[[], int] = vars(torch._C).get("_cuda_getDevice", NotImplemented)
# The allocation of Inductor's generated code, on the current device: a third of torch.empty's cost.
empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
ProfilerRange = torch._C._profiler._RecordFunctionFast


def gpu_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


# Modules and their wrappers

reparametrize = _reparametrize_module
find_tensors = _find_tensors
fsdp_roots = _module_state_mapping  # its keys are the modules that FSDP has been applied to
FSDP_MARK = "_is_fsdp_managed_module"
# The names of a function of torch.distributed.utils, and of a method of GradScaler.
BROADCAST_MODULE, CHECK_OVERFLOW = "_sync_module_states", "_check_inf_per_device"


def active_ddp() -> DistributedDataParallel | None:
    """The one whose forward pass is running. The compiler can trace this, but not DDP's getter."""
    return DistributedDataParallel._active_ddp_module


def forward_pre_hooks(module: nn.Module) -> Iterable[Callable[..., object]]:
    return module._forward_pre_hooks.values()


def all_forward_hooks(module: nn.Module) -> list[Callable[..., object]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_forward_hooks() -> bool:
    return bool(
        nn.modules.module._global_forward_pre_hooks or nn.modules.module._global_forward_hooks
    )


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_pre_hooks or module._backward_hooks)


def own_parameters(module: nn.Module) -> MutableMapping[str, Tensor | None]:
    """Unlike setattr, this takes a tensor that is no Parameter."""
    return module._parameters  # type: ignore[return-value]


def ddp_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """The very list of those that it averages."""
    return ddp._module_parameters


def ddp_has_comm_hook(ddp: DistributedDataParallel) -> bool:
    return bool(ddp._comm_hooks)


def mark_ddp_ignored(tensor: Tensor) -> None:
    tensor._ddp_ignored = True  # type: ignore[attr-defined]


def overflow_flags(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> list[Tensor]:
    return list(scaler._found_inf_per_device(optimizer).values())


# Process groups

default_store = c10d._get_default_store


def device_types(group: dist.ProcessGroup) -> list[torch.device]:
    return group._device_types


def start_all_gather(group: dist.ProcessGroup, output: Tensor, own: Tensor) -> dist.Work:
    """dist.all_gather_into_tensor, without its Python."""
    return group._allgather_base(output, own)


def group_ranks() -> dict[dist.ProcessGroup, dict[int, int]]:
    """PyTorch's own table, from which destroy_process_group drops a group."""
    return c10d._world.pg_group_ranks


def group_names() -> Mapping[dist.ProcessGroup, str]:
    return c10d._world.pg_names


def timeout_of(group: dist.ProcessGroup) -> float | None:
    for device in group._device_types:
        if (options := getattr(group._get_backend(device), "options", None)) is not None:
            return options._timeout.total_seconds()
    return None


def set_timeout(backend_options: Any, seconds: float) -> None:
    backend_options._timeout = timedelta(seconds=seconds)


def new_gloo(
    store: dist.Store, rank: int, size: int, places: Sequence[Mapping[str, str]], seconds: float
) -> dist.ProcessGroupGloo:
    """Connect at once, listening on each place's `interface` or `hostname`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(**place, lazy_init=False) for place in places]
    options._threads = 2 * len(places)
    set_timeout(options, seconds)
    return gloo(store, rank, size, options)


# Selective checkpointing


def in_selective_checkpoint() -> bool:
    """Whether this is the forward pass of a selective checkpoint, or its recompute."""
    if not torch._C._len_torch_dispatch_stack():
        return False
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
    from torch.utils.checkpoint import _CachedTorchDispatchMode, _CachingTorchDispatchMode

    kinds = _CachingTorchDispatchMode, _CachedTorchDispatchMode
    return any(isinstance(mode, kinds) for mode in _get_current_dispatch_mode_stack())


def disable_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    return torch.utils._python_dispatch._disable_current_modes()


# torch.compile


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


@contextlib.contextmanager
def autograd_allowed() -> Iterator[None]:
    """An operator's body runs below autograd, where nothing would be recorded."""
    with contextlib.ExitStack() as stack:
        for name in "AutogradFunctionality", "AutogradOther", "ADInplaceOrView":
            key = getattr(torch._C.DispatchKey, name)
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        yield


def ordered_effect() -> Any:
    from torch._library.effects import EffectType

    return EffectType.ORDERED


@functools.cache
def keep_in_order(operator: Any, has_effect: bool = True) -> None:
    """Make Inductor run an operator in order with those of ordered effect. This imports Inductor.

    Inductor (PyTorch 2.11 and 2.13) files the tie between two such operators under a buffer's name
    and looks it up under an operation's. So it swaps them to save memory, differently on ranks
    whose shapes differ. This lowering files the tie where the scheduler looks, and adds an
    operator without the effect to the same chain.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    call = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        graph = V.graph
        previous, start = graph.effectful_ops.get(ordered_effect()), len(graph.operations)
        result = call(*args, **kwargs)
        for new in graph.operations[start:]:
            if isinstance(new, ir.FallbackKernel) and new.op_overload is operator:
                if previous is not None:
                    graph.additional_star_deps[new.get_operation_name()].add(previous.get_name())
                if not has_effect:
                    graph.effectful_ops[ordered_effect()] = new
        return result

    lowering.lowerings[operator] = lower
