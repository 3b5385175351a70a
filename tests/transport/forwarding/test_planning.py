"""The planning kernels on a GPU, and their loading. tests/kernels runs them in the interpreter."""

from unittest import mock

import pytest

import ep_layers as ep
from ep_layers.transport.forwarding import kernel_planning
from ep_layers.transport.forwarding.chunks import Cut
from ep_layers.transport.forwarding.cpu import CpuForwarding
from tests.backends import on_ranks
from tests.dispatcher.judging import judge, judge_error
from tests.reference import Case
from tests.transport.forwarding.tables import Call, check_kernels, check_small_cases, in_order
from tests.transport.scenarios import fresh_trip
from tests.trip import caught


@pytest.mark.gpu
def test_the_kernels_make_the_same_tables():
    check_small_cases("cuda:0")
    call = Call(in_order(2, 4), rank=5, num_local=32, tokens=4096, top_k=8, cut=Cut(7, 586))
    wide = call.but(nodes=in_order(130, 2), rank=200, num_local=1, tokens=600, cut=Cut(9, 67))
    for each in call, call.but(max_recv_rows=10**5, alignment=128), wide, wide.but(bad_rank=259):
        check_kernels(each, "cuda:0")


@on_ranks(4, "cpu-2x2")
def test_kernels_that_one_rank_cannot_load_are_an_error_on_all(env):
    connect = CpuForwarding.__init__

    def as_on_a_gpu(self, rendezvous, device, nodes, timeout):
        kernel_planning.load_kernels(rendezvous, device, timeout)
        connect(self, rendezvous, device, nodes, timeout)

    error = ImportError("No module named 'triton'") if env.rank == 1 else None
    with (
        mock.patch.object(CpuForwarding, "__init__", as_on_a_gpu),
        mock.patch.object(kernel_planning, "_plan_one_token", side_effect=error),
    ):
        error = caught(fresh_trip(env, Case()).run)
        automatic = fresh_trip(env, Case(), transport="auto").run()
    judge_error(env, error, ep.InvalidInput, "rank 1 cannot load", "No module named 'triton'")
    assert automatic.dispatcher.transport == "collective"
    judge(env, automatic)
