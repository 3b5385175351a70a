"""Checks for tests that run on the ranks. Each gathers first, so all ranks must call it."""

from unittest import mock

from tests.dispatcher.mistakes import assert_same_error
from tests.reference import World
from tests.trip import compare_each


def judge(env, *trips, num_hops=2):
    """Compares these Trips with the reference: their gradients too, if they have any."""
    __tracebackhide__ = True
    cases, results = [trip.case for trip in trips], [trip.result() for trip in trips]
    judge_results(env, cases, results, num_hops, backward=bool(trips[0].leaves))


def judge_results(env, cases, results, num_hops=2, **options):
    __tracebackhide__ = True
    by_rank = env.gather(results)
    if env.rank == 0:
        with mock.patch.object(World, "num_hops", 3 if env.ranks_per_node else num_hops):
            compare_each(cases, by_rank, **options)


def judge_error(env, error, kind, *words):
    __tracebackhide__ = True
    assert_same_error(env.gather(error), kind, words)
