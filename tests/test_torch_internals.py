"""PyTorch's private names still mean what we take them to mean.

Those of the compiler, of selective checkpointing and of the GPU are tried by those features' tests.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel

from ep_layers import _torch_internals as internals
from tests.backends import on_ranks
from tests.worker import GROUP_TIMEOUT


def test_autograd_and_the_profiler():
    x, seen = torch.ones(2, requires_grad=True), []

    def hook(grad):
        internals.at_end_of_backward(lambda: seen.append(x.grad.clone()))
        seen.append((internals.backward_pass_id() >= 0, internals.backward_keeps_graph()))

    x.register_hook(hook)
    x.sum().backward(retain_graph=True)
    assert seen[0] == (True, True) and seen[1].tolist() == [1, 1]
    assert internals.backward_pass_id() == -1
    before = internals.version_of(x.grad)
    internals.foreach_mul_([x.grad], 2)
    assert internals.version_of(x.grad) > before and internals.foreach_norm([x.grad], 1)[0] == 4

    first, second, will_run = x * 2, x * 3, []
    (total := first + second).register_hook(
        lambda _: will_run.append(internals.backward_will_run(second.grad_fn))
    )
    for wanted in x, first:
        torch.autograd.grad(total.sum(), wanted, retain_graph=True)
    assert will_run == [True, False]

    assert not internals.is_profiling() and not internals.in_selective_checkpoint()
    with torch.profiler.profile() as profiler, internals.ProfilerRange("ours"):
        assert internals.is_profiling()
    assert "ours" in [event.name for event in profiler.events()]


@on_ranks(2, "cpu")
def test_wrappers_and_groups(env):
    group, linear, active = env.group, nn.Linear(2, 2), []
    assert not internals.all_forward_hooks(linear) and not internals.has_backward_hooks(linear)
    for register in linear.register_full_backward_pre_hook, linear.register_full_backward_hook:
        with register(print):
            assert internals.has_backward_hooks(linear)
    assert not internals.has_global_forward_hooks()
    with nn.modules.module.register_module_forward_hook(print):
        assert internals.has_global_forward_hooks()
    linear.register_forward_pre_hook(hook := lambda *_: active.append(internals.active_ddp()))
    assert internals.all_forward_hooks(linear) == [*internals.forward_pre_hooks(linear)] == [hook]
    ddp = DistributedDataParallel(linear, process_group=group)
    ddp(torch.ones(2))
    assert active == [ddp] and not internals.ddp_has_comm_hook(ddp)
    assert {*internals.ddp_parameters(ddp)} == {*internals.own_parameters(linear).values()}
    assert hasattr(dist.utils, internals.BROADCAST_MODULE)
    assert hasattr(torch.amp.GradScaler, internals.CHECK_OVERFLOW)

    sharded = fsdp.fully_shard(nn.Linear(2, 2), mesh=dist.DeviceMesh.from_group(group, "cpu"))
    assert sharded in internals.fsdp_roots and getattr(sharded, internals.FSDP_MARK)

    assert list(internals.group_ranks()[group]) == [0, 1]
    assert internals.group_names()[group] == group.group_name
    assert internals.timeout_of(group) == GROUP_TIMEOUT.total_seconds()
    assert torch.device("cpu") in internals.device_types(group)
    internals.start_all_gather(group, both := torch.empty(2), torch.tensor([1.0 + env.rank])).wait()
    assert both.tolist() == [1, 2]
