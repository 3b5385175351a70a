"""On a CPU, large sums are made in blocks."""

from unittest import mock

import pytest

from ep_layers.transport.all_to_all import indices
from tests.backends import on_ranks
from tests.dispatcher.judging import judge_results
from tests.reference import Case
from tests.trip import STATIC, differing, round_trip


@on_ranks(4, "cpu cpu-2x2")
@pytest.mark.parametrize(
    "case",
    [Case(tokens=(17, 0, 5), routing="holes", alignment=4), STATIC],
    ids=["dynamic", "static"],
)
def test_blocks_give_the_same_bits(env, case):
    with mock.patch.object(indices, "_HOST_BLOCK_BYTES", 3000):
        result = round_trip(env, case)
    assert not differing(result, round_trip(env, case))
    judge_results(env, [case], [result])
