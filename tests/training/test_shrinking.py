"""A job goes on in a smaller group after a rank has died, as docs/troubleshooting.md describes."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import ep_layers as ep
from tests.backends import on
from tests.training import setups

STEPS, SAVED_AFTER, KILLED_AFTER, VICTIM = 6, 2, 3, 1


def _build(group):
    torch.manual_seed(0)
    layer = ep.EPMoELayer(16, 32, 8, 2, ep_group=group).double()
    model = layer if group is None else DistributedDataParallel(ep.prepare_ddp(layer))
    return layer, model, ep.prepare_optimizer(torch.optim.Adam(model.parameters(), 0.01))


def _step(model, optimizer, step, rank=0, size=1):
    generator = torch.Generator().manual_seed(step)
    x, target = (
        torch.randn(32, 16, generator=generator, dtype=torch.float64).chunk(size)[rank]
        for _ in range(2)
    )
    (model(x) - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _lose_a_rank(env, folder):
    store = dist.distributed_c10d._get_default_store()
    _, model, optimizer = _build(dist.group.WORLD)
    with pytest.raises(ep.PeerTimeout) as lost:
        for step in range(STEPS):
            if step == SAVED_AFTER:
                setups.save(None, folder, model, optimizer)
            if step == KILLED_AFTER:
                store.set(f"stepped {env.rank}", "")
                if env.rank == VICTIM:
                    store.wait([f"stepped {rank}" for rank in range(4)])
                    os.kill(os.getpid(), signal.SIGKILL)
            _step(model, optimizer, step, env.rank, 4)

    survivors = [rank for rank in range(4) if rank not in lost.value.ranks][:2]
    dist.destroy_process_group()
    if env.rank not in survivors:
        return None
    rank = survivors.index(env.rank)
    dist.init_process_group("gloo", store=dist.PrefixStore("2", store), rank=rank, world_size=2)
    layer, model, optimizer = _build(dist.group.WORLD)
    setups.load(None, folder, model, optimizer)
    for step in range(SAVED_AFTER, STEPS):
        _step(model, optimizer, step, rank, 2)
    return ep.full_state_dict(layer.state_dict())


@on("cpu")
def test_two_of_four_ranks_resume_in_the_same_processes_after_one_is_killed(ranks, tmp_path):
    with ranks.throwaway(4) as own:
        outcomes = own.run_to_exit(_lose_a_rank, 4, str(tmp_path))
    assert [outcome.exit_code for outcome in outcomes] == [None, -signal.SIGKILL, None, None]
    layer, model, optimizer = _build(None)
    for step in range(STEPS):
        _step(model, optimizer, step)
    for rank in 0, 2:
        torch.testing.assert_close(outcomes[rank].value, dict(layer.state_dict()))
