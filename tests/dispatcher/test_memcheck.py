"""Every kernel and path at tiny sizes. `make memcheck` runs this file under compute-sanitizer.

The ranks are whole interpreters, which the sanitizer follows, and share the GPU without MPS.
"""

import pytest
import torch

import ep_layers as ep
from tests.dispatcher.trip import Trip, caught, compare_each, make_dispatcher
from tests.reference import Case

pytestmark = pytest.mark.backends("peer")

SMALL = Case(tokens=(9, 5), hidden=64, routing="holes", num_sms=2)
CASES = [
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
TIMEOUT = 300


def _fail_in_every_way(env):
    """Failed calls have paths of their own, and a bad id must not become an address."""
    case = SMALL.but(routing="distinct", spare_rows=0)
    errors = []
    for bad_id, options in [(10**6, {}), (-7, {"max_recv_rows": None}), (0, {"max_recv_rows": 1})]:
        trip = Trip(env, case, make_dispatcher(env, case, timeout=TIMEOUT, **options))
        trip.inputs["ids"][0, 0] = bad_id

        def step(trip=trip):
            got = trip.dispatch().got
            trip.dispatcher.combine(got.tokens, got.plan, got.weights).sum().backward()

        errors.append(caught(step, trip.dispatcher.check))
    return errors


def _everything(env):
    results = []
    for case in CASES:
        before = ep.kernels.launch_count()
        trip = Trip(env, case, make_dispatcher(env, case, timeout=TIMEOUT))
        results.append(trip.run().result())
        assert ep.kernels.launch_count() > before
    with make_dispatcher(env, SMALL, ep_group=env.fresh_group(), timeout=TIMEOUT) as last_user:
        Trip(env, SMALL, last_user).run()  # closing has a kernel too
    return results, _fail_in_every_way(env)


def test_every_kernel_and_path(ranks):
    with ranks.within(TIMEOUT).throwaway(2, spawn=True, mps=False) as own:
        for num_ranks in (1, 2):
            results, errors = zip(*own.run(_everything, num_ranks), strict=True)
            compare_each(CASES, results)
            for each in errors:
                kinds = [error and error.kind for error in each]
                assert kinds == [ep.InvalidInput, ep.InvalidInput, ep.CapacityExceeded]
