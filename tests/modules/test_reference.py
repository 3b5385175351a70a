"""Outputs, every gradient and the statistics, against the dense layer."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import ep_layers as ep
from ep_layers.modules.experts import grouped_gemm
from ep_layers.transport.peer.inflight import InFlightTensors
from tests.backends import NO_GROUP, ONE_NODE, on_ranks, on_rows, row
from tests.modules.cases import Case, Trial, poison

CASES = [
    Case(),
    Case(dtype=torch.float32),
    Case(dtype=torch.float16, losses=False),
    Case(autocast=True),
    Case(hidden=100, width=33),
    Case(hidden=136, width=264, tokens=(300, 7, 129, 64)),
    Case(top_k=1, dtype=torch.float32),
    Case(top_k=16, local_experts=16),
    Case(tokens=(0, 1, 16, 0)),
    Case(tokens=(1, 0, 0, 0)),
    Case(tokens=(0,)),
    Case(routing="replayed", top_k=3),
    Case(routing="replayed", top_k=3, padding=True, dtype=torch.float32),
    Case(routing="given", padding=True),
    Case(routing="first_two"),
    Case(routing="first_two", static=True),
    Case(padding=True, dtype=torch.float32),
    Case(alignment=8, dtype=torch.float32),
    Case(static=True, tokens=(0, 1, 16, 0)),
    Case(static=True, dtype=torch.float32, alignment=4),
    Case(reentrant=True, dtype=torch.float32),
    Case(reentrant=False, dtype=torch.float32),
    Case(reentrant=False, autocast=True, padding=True),
]


def one_step(env, case):
    trial = Trial(env, case)
    poison(env.device)
    trial.run()


@on_rows(
    "num_ranks case",
    *(row(ONE_NODE, 4, case, id=repr(case)) for case in CASES),
    *(row("cpu peer", n, Case(tokens=(9, 16, 0)), id=f"{n} ranks") for n in (1, 2, 3, 6)),
    row("cpu nccl", 4, Case(dtype=torch.float64, routing="replayed", padding=True), id="float64"),
)
def test_a_step(ranks, num_ranks, case):
    ranks.run(one_step, num_ranks, case)


@on_ranks(NO_GROUP)
def test_no_process_group(env):
    for case in CASES:
        print(case)
        one_step(env, dataclasses.replace(case, local_experts=4 * case.local_experts))


@on_ranks(4)
@pytest.mark.parametrize("static", [False, True])
def test_grouped_products_ignore_unwritten_memory(env, static):
    """On a CPU, grouped_mm stands in for the kernel, and leaves NaN wherever that may."""
    real = F.grouped_mm

    def careless(a, b, *, offs):
        assert a.is_contiguous() if b.dim() == 3 else a.mT.is_contiguous() and b.is_contiguous()
        product = real(a, b, offs=offs)
        if b.dim() == 3:
            product[offs[-1] :] = torch.nan
        else:
            product[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return product

    on_cpu = env.device.type == "cpu"
    has_kernel = (lambda rows: True) if on_cpu else grouped_gemm._has_grouped_kernel
    case = Case(routing="five_and_eleven", local_experts=4, alignment=128, static=static)
    with (
        mock.patch.object(F, "grouped_mm", side_effect=careless if on_cpu else real) as spy,
        mock.patch.object(grouped_gemm, "_has_grouped_kernel", has_kernel),
    ):
        trial = Trial(env, case, fused=False)
        for step in range(3):
            poison(env.device)
            trial.run(step)
        trial = Trial(env, Case(static=static), fused=False)
        with torch.autograd.set_detect_anomaly(True):
            poison(env.device)
            trial.run()
    is_grouped = on_cpu or torch.cuda.get_device_capability()[0] in (9, 10)
    assert env.rank or spy.call_count == 4 * 6 * is_grouped  # four steps of six products


class _Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self, got):
        return got.tokens * self.weight[0]


@on_ranks(4, "peer nccl-2x2")
@pytest.mark.parametrize("mode", ["normal", "low_latency"])
@pytest.mark.parametrize("reader", ["own experts", "anomaly detection", "custom experts"])
def test_spare_rows_are_zeroed_only_where_something_may_read_them(env, mode, reader):
    options = {"ep_group": env.group, "transport": env.transport, "mode": mode}
    options |= {"max_tokens_per_rank": 16, "max_recv_rows": 1024}
    experts, zeroed = _Scale() if reader == "custom experts" else None, []
    layer = ep.EPMoELayer(64, 8, 8, 2, experts=experts, **options).to(env.device, torch.bfloat16)

    def full_of_nan(self, shape, dtype, new=InFlightTensors.new):
        """New memory may hold zeros by chance."""
        tensor = new(self, shape, dtype)
        return tensor.fill_(torch.nan) if dtype == torch.bfloat16 else tensor

    def look(rows):
        zeroed.append(not rows[128:].any())

    def watch(_, args, out):
        look(args[0].tokens)
        out.register_hook(look)

    layer.experts.register_forward_hook(watch)
    x = torch.randn(16, 64, device=env.device, dtype=torch.bfloat16, requires_grad=True)
    with (
        torch.autograd.set_detect_anomaly(reader == "anomaly detection"),
        mock.patch.object(InFlightTensors, "new", full_of_nan),
    ):
        grads = torch.autograd.grad(layer(x).sum(), [x, *layer.parameters()])
    layer.dispatcher.check()
    assert zeroed == [reader != "own experts"] * 2
    assert all(grad.isfinite().all() for grad in grads)
