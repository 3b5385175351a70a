"""Every kernel and path at tiny sizes. `make memcheck` runs this file under compute-sanitizer.

The ranks are then whole interpreters, which the sanitizer follows, and share the GPU without MPS.
"""

import os

import pytest
import torch

import ep_layers as ep
from ep_layers import kernels
from tests.backends import on
from tests.modules.experts.problems import launches
from tests.reference import Case
from tests.trip import Trip, caught, compare_each, make_dispatcher

pytestmark = on("peer")

SMALL = Case(tokens=(9, 5), hidden=64, routing="holes", num_sms=2)
NORMAL = [
    *(
        SMALL.but(dtype=dtype, weighted=weighted, **path)
        for dtype in (torch.bfloat16, torch.float16, torch.float32)
        for weighted in (True, False)
        for path in ({}, {"tma": False}, {"hidden": 7})
    ),
    SMALL.but(hidden=100, id_dtype=torch.int32, alignment=4),
    SMALL.but(strides="misaligned"),
    SMALL.but(strides="wide_rows"),
    SMALL.but(hidden=7168 + 8, tokens=3),
    SMALL.but(hidden=7168 + 8, tokens=3, tma=False),
    SMALL.but(top_k=64, local_experts=40, tokens=4),
    SMALL.but(top_k=64, routing="one_expert_each", tokens=2),
    SMALL.but(tokens=(300, 0), hidden=8, num_sms=1),
    SMALL.but(tokens=0),
    SMALL.but(spare_rows=0),
    SMALL.but(spare_rows=11, alignment=8),
    SMALL.but(spare_rows=11, alignment=8, hidden=7),
    SMALL.but(tokens=(1, 40), combine_hidden=2**16, num_sms=8),  # the window grows
]
FP8 = [
    *(
        SMALL.but(quantization=kind, dequantize=dequantize, alignment=4, **path)
        for kind, dequantize in [("fp8_block128", True), ("fp8_block128_pow2", False)]
        for path in (
            {"hidden": 256},
            {"hidden": 256, "tma": False},
            {"hidden": 144, "dtype": torch.float32},
            {"hidden": 131, "dtype": torch.float16, "spare_rows": 3},
            {"hidden": 7168 + 16, "tokens": 3},
        )
    ),
]


def _in_low_latency_mode(cases):
    # An odd period, so that each path meets both kinds of call.
    cases = [case.but(mode="low_latency", hooks=i % 5 in (1, 3)) for i, case in enumerate(cases)]
    return [case.but(spare_rows=0) if case.combine_hidden else case for case in cases]


CASES = {
    "normal": NORMAL,
    "fp8": FP8,
    "low_latency": _in_low_latency_mode(NORMAL),
    "low_latency_fp8": _in_low_latency_mode(FP8),
}
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ  # as `make memcheck` sets it
TIMEOUT = 300 if SANITIZED else 10


def _fail_in_every_way(env, like):
    """Failed calls have paths of their own, and a bad id must not become an address."""
    case = like.but(routing="distinct", spare_rows=0)
    errors = []
    for bad_id, options in [(10**6, {}), (-7, {"max_recv_rows": None}), (0, {"max_recv_rows": 1})]:
        trip = Trip(env, case, make_dispatcher(env, case, timeout=TIMEOUT, **options))
        trip.inputs["ids"][0, 0] = bad_id

        def step(trip=trip):
            got = trip.dispatch().got
            trip.dispatcher.combine(got.tokens, got.plan, got.weights).sum().backward()

        errors.append(caught(step, trip.dispatcher.check))
    return errors


def _everything(env, cases):
    results = []
    for case in cases:
        before = kernels.launch_count()
        trip = Trip(env, case, make_dispatcher(env, case, timeout=TIMEOUT))
        results.append(trip.run().result())
        assert kernels.launch_count() > before
    with make_dispatcher(env, cases[0], ep_group=env.fresh_group(), timeout=TIMEOUT) as last_user:
        trip = Trip(env, cases[0], last_user).run()
        for _ in range(5):  # dropped hooks and closing have kernels too
            last_user.start_dispatch(*trip.dispatch_args())
    return results, _fail_in_every_way(env, cases[0])


@pytest.fixture(scope="module")
def watched(ranks):
    if not SANITIZED:
        yield ranks
        return
    with ranks.within(TIMEOUT).throwaway(2, spawn=True, mps=False) as own:
        yield own


@pytest.mark.parametrize("num_ranks", [2, 1])
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_and_path(watched, name, num_ranks):
    results, errors = zip(*watched.run(_everything, num_ranks, CASES[name]), strict=True)
    compare_each(CASES[name], results)
    for each in errors:
        kinds = [error and error.kind for error in each]
        assert kinds == [ep.InvalidInput, ep.InvalidInput, ep.CapacityExceeded]


def _beside_the_gemms(env):
    """Enough tokens for a transfer to publish its groups, and for the GEMMs to use clusters."""
    torch.manual_seed(env.rank)
    where = {"ep_group": env.group, "device": env.device, "dtype": torch.bfloat16}
    x = torch.randn(2100 - env.rank, 1032, device=env.device).bfloat16().requires_grad_()
    static = {"max_tokens_per_rank": 2100, "max_recv_rows": 8400}
    for options in {}, {"num_sms": 2, **static}:
        layer = ep.EPMoELayer(1032, 72, 6, 2, timeout=TIMEOUT, **where, **options)
        expected = layer(x, on_dispatch=lambda _: None)
        with launches() as seen:
            (y := layer(x)).sum().backward()
        assert torch.equal(y, expected) and any(problem.join for _, problem in seen)
        ep.check(layer)


def test_transfers_beside_the_gemms(watched):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper's GEMMs follow the transfers")
    watched.run(_beside_the_gemms, 2)
