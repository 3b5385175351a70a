"""The fused experts send their rows' gradients back before they compute their weights'."""

import sys
from unittest import mock

import pytest
import torch

import ep_layers as ep
from ep_layers.kernels.experts.segments import Segments
from tests.backends import on, skip_unless_gpu_has
from tests.modules.cases import Case, Trial
from tests.modules.experts.problems import launches
from tests.modules.traces import transfers_logged

SMALL = Case(tokens=(9, 0), hidden=16, width=8, dtype=torch.float16, routing="given")
ROWS = "<out out> DOWN_BACKWARD UP_BACKWARD"
WEIGHTS = "WEIGHT_GRAD WEIGHT_GRAD"


def backward_pass(trial, wanted=None):
    """Its order, and the gradients of x and the experts."""
    inputs, log = trial.device_inputs(), []
    y = trial.forward(inputs)
    leaves = wanted or [inputs["x"], *trial.layer.experts.parameters()]
    with transfers_logged(trial.layer.dispatcher, log), launches(log):
        grads = torch.autograd.grad(y, leaves, inputs["grad"], allow_unused=True)
    trial.layer.dispatcher.check()
    return " ".join(each if isinstance(each, str) else each[1].gemm.name for each in log), grads


def check_order_and_hooks(env):
    trial = Trial(env, SMALL)
    experts = trial.layer.experts
    order, expected = backward_pass(trial)
    assert order == f"{ROWS} <back {WEIGHTS} back>"
    # Nothing is sent that autograd would not have sent.
    order, grads = backward_pass(trial, list(experts.parameters()))
    assert order == f"{ROWS} {WEIGHTS}"
    torch.testing.assert_close(grads, expected[1:], rtol=0, atol=0)

    for double in (lambda grad: grad * 2), (lambda grad: grad.mul_(2)):

        def hook_rows(_, args, double=double):
            args[0].tokens.register_hook(double)

        with experts.register_forward_pre_hook(hook_rows):
            order, grads = backward_pass(trial)
        assert order == f"{ROWS} <back {WEIGHTS} back> <back back>"
        torch.testing.assert_close(grads[0], 2 * expected[0])


def check_out_of_memory(env):
    """Before the transfer has started, and after."""
    trial, error = Trial(env, SMALL), torch.OutOfMemoryError("a test has taken it")
    for name in "new_weight_grad", "weight_grad":
        effect = error if env.rank == 1 else getattr(Segments, name)
        with pytest.raises(ep.CapacityExceeded, match="rank 1 ran out of memory"):
            with mock.patch.object(Segments, name, autospec=True, side_effect=effect):
                backward_pass(trial)
            trial.forward(trial.device_inputs())
        backward_pass(trial)


def everything(env):
    if env.device.type == "cpu":
        # The rank has inherited a Triton that was imported before it had the variable.
        for name in [name for name in sys.modules if name.partition(".")[0] == "triton"]:
            if not name.startswith("triton._C"):
                del sys.modules[name]
        from tests.kernels import interpreted

        interpreted.mend_interpreter()
        interpreted.mend_masks()
    Trial(env, SMALL).run()
    Trial(env, SMALL, num_chunks=2, recompute_dispatch=True).run()
    Trial(env, SMALL, mode="low_latency", max_tokens_per_rank=9, num_chunks=3).run()
    check_order_and_hooks(env)
    check_out_of_memory(env)


@on("cpu peer nccl")
def test_the_returning_combine_runs_beside_the_weight_gradients(ranks):
    pytest.importorskip("triton")
    on_cpu = ranks.pool.device_type == "cpu"
    if not on_cpu:
        skip_unless_gpu_has("fused experts")
    with ranks.within(180).throwaway(2, environ={"TRITON_INTERPRET": "1"} if on_cpu else {}) as own:
        own.run(everything, 2)
