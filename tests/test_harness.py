"""The harness itself: every other test trusts it to report what went wrong on a rank."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from tests.backends import NO_GROUP, on, on_ranks
from tests.ranks import RanksFailed

pytestmark = on("cpu")


def _sum_of_ranks(env, rank_lists=None):
    total = torch.tensor(env.rank)
    dist.all_reduce(total, group=env.subgroups(rank_lists) if rank_lists else env.group)
    return int(total)


def _has_group(env):
    return env.group is not None


def test_groups_need_only_the_ranks_of_the_run(ranks):
    assert ranks.run(_sum_of_ranks, 2) == [1, 1]
    assert ranks.run(_sum_of_ranks, 4, [[0, 2], [1, 3]]) == [2, 4, 2, 4]
    assert ranks.run(_sum_of_ranks, 8) == [28] * 8
    assert ranks.run(_has_group, 1) == [True]
    assert ranks.run_alone(_has_group) is False


def _fail_on_rank_one(env):
    assert env.rank + 40 != 41


@pytest.mark.xfail(raises=RanksFailed, strict=True)
@on_ranks([NO_GROUP, 2])
def test_a_test_that_takes_env_runs_on_every_count_and_rank(env):
    assert env.rank == 0


def _hang_on_rank_one(env):
    time.sleep(600 * env.rank)


def _exit_on_rank_one(env):
    if env.rank == 1:
        os._exit(7)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (_fail_on_rank_one, r"ranks \[1\] raised.*assert \(1 \+ 40\) != 41"),
        (_hang_on_rank_one, r"ranks \[1\] had not finished.*in _hang_on_rank_one"),
        (_exit_on_rank_one, r"ranks \[1\] exited with 7"),
    ],
    ids=["raise", "hang", "exit"],
)
def test_a_failure_is_reported_and_the_next_run_works(ranks, body, report):
    with ranks.throwaway(2) as own:
        assert own.run(_sum_of_ranks, 2) == [1, 1]
        with pytest.raises(RanksFailed, match=f"(?s){report}"):
            own.within(3).run(body, 2)
        assert own.run(_sum_of_ranks, 2) == [1, 1]


def _process_id(env):
    return os.getpid()


def test_only_a_worn_pool_is_replaced(ranks, monkeypatch):
    with ranks.throwaway(1) as own:
        first = own.run_alone(_process_id)
        own.pool.close_if_worn()
        assert own.run_alone(_process_id) == first
        monkeypatch.setattr("tests.ranks.MAX_THREADS", 0)
        own.pool.close_if_worn()
        assert own.run_alone(_process_id) != first
