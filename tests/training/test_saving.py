"""Optimizer state of any shape resumes exactly, and a save that lacks experts is reported."""

import io
import threading
from unittest import mock

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions

import ep_layers as ep
from ep_layers.modules import partial_saves
from tests.backends import on, on_ranks
from tests.training import pairs, setups


class Odd(torch.optim.Optimizer):
    """Every kind of state that is not for each expert: flat, scalar, Python's, and nested."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            new = {"flat": p.new_zeros(p.numel()), "norm": p.new_ones(()), "top": 1.0}
            state = self.state[p] = self.state[p] or new | {"sums": {"all": p.new_zeros(1, 3)}}
            state["flat"] += p.grad.flatten()
            if p.dim() == 3:  # for each expert, but not of its shape
                state["gram"] = state.get("gram", 0) + p.grad @ p.grad.mT
                state["norm"] += state["gram"].norm().sqrt()
            state["norm"] += p.grad.norm()
            state["top"] += p.grad.max().abs().item()
            state["sums"]["all"] += p.grad.abs().sum()
            scale = state["norm"] + state["top"] + state["sums"]["all"][0, 0].sqrt()
            p -= self.param_groups[0]["lr"] * state["flat"].view_as(p) / scale


def adafactor(parameters, lr):
    from transformers import Adafactor

    return Adafactor(parameters, lr, relative_step=False, scale_parameter=False, beta1=0.5)


def train(env, net, optimizer, step):
    pairs.backward(env, net, step)
    optimizer.step()
    optimizer.zero_grad()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@on_ranks(4, "cpu")
def test_optimizer_state_of_any_shape_resumes(env, tmp_path):
    def start(kind, ep_size):
        net = pairs.in_ddp(env, ep_size, linear_bias=kind is not adafactor)
        return net, kind(net.parameters(), 0.01)

    def by_dcp(saved, fresh, flatten=False):
        options = StateDictOptions(flatten_optimizer_state_dict=flatten)
        setups.save(env.group, tmp_path, *saved, options)
        setups.load(env.group, tmp_path, *fresh, options)

    def by_file(saved, fresh, gather=lambda state: state):
        for source, target in zip(saved, fresh, strict=True):
            target.load_state_dict(through_a_file(gather(source.state_dict())))

    def whole_file(saved, fresh):
        by_file(saved, fresh, ep.full_state_dict)

    def plain_parts(saved, fresh):
        """As an optimizer that was not prepared saved its state in the first release."""
        by_file(saved[:1], fresh[:1])
        fresh[1].load_state_dict(through_a_file(type(saved[1]).state_dict.__wrapped__(saved[1])))

    ways = [by_dcp, lambda *both: by_dcp(*both, True), by_file, whole_file, plain_parts]
    for kind in Odd, adafactor, torch.optim.Adafactor, torch.optim.NAdam:
        saved, resumed = start(kind, 2), []
        train(env, *saved, 0)
        for way in ways:
            resumed.append(start(kind, 2))
            way(saved, resumed[-1])

        if kind in (Odd, torch.optim.Adafactor):  # whose moment of a bias is over the experts
            with pytest.raises(ep.InvalidInput, match="belongs to each of 2 ranks"):
                whole_file(saved, start(kind, 4))
        else:
            want = ep.full_state_dict(saved[1].state_dict())["state"]
            for way, ep_size in (by_dcp, 4), (whole_file, 1):
                way(saved, fresh := start(kind, ep_size))
                have = ep.full_state_dict(fresh[1].state_dict())["state"]
                for state in *have.values(), *want.values():
                    state.pop("RMS", None)
                torch.testing.assert_close(have, want, rtol=0, atol=0)
        for each in saved, *resumed:
            train(env, *each, 1)
            pairs.assert_close(pairs.whole(each[0]), pairs.whole(saved[0]))


@on_ranks(4)
@mock.patch.dict(partial_saves._by_ranks, clear=True)  # or later tests would hear of these saves
def test_a_save_on_one_rank_stops_the_next_step(env):
    for net, clips in (pairs.in_ddp(env, 2), True), (pairs.in_fsdp(env, 2), False):
        optimizer = torch.optim.Adam(net.parameters())

        def step(net=net, optimizer=optimizer, clips=clips):
            optimizer.zero_grad()
            pairs.backward(env, net)
            if clips:
                torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()

        step()
        for owner in net, optimizer:
            unchanged = pairs.snapshot(net)
            if env.rank == 0:
                torch.save(owner.state_dict(), io.BytesIO())
            with pytest.raises(ep.InvalidInput, match=r"ranks \[0\] pickled .*full_state_dict"):
                step()
            assert unchanged()

            state = owner.state_dict()
            whole = ep.full_state_dict(state)
            torch.save([state, whole] if env.rank == 0 else state, io.BytesIO())
            step()

        if env.rank == 0:
            torch.save(dict(net.named_parameters()), io.BytesIO())
        with pytest.raises(ep.InvalidInput, match=r"ranks \[0\] pickled"):
            step()

        # A background thread of one rank may be a step behind another's.
        saver = threading.Thread(target=torch.save, args=(net.state_dict(), io.BytesIO()))
        for turn in range(2):
            if env.rank % 2 == turn:
                saver.start()
                saver.join()
            step()

    with pytest.raises(ep.InvalidInput, match=r"cannot be pickled.*full_state_dict"):
        torch.save(pairs.model(env, env.group), io.BytesIO())


def save_and_exit(env):
    """Of ranks 0 and 1 only the first saves. Ranks 1 and 2 share another model, and both save."""
    for members, savers in ([0, 1], [0]), ([1, 2], [1, 2]):
        if group := env.subgroups([members]):
            state = pairs.model(env, group).state_dict()
            if env.rank in savers:
                torch.save({name: value.cpu() for name, value in state.items()}, io.BytesIO())
    torch.distributed.destroy_process_group()
    raise SystemExit(0)


@on("cpu")
def test_a_last_save_on_one_rank_fails_the_job(ranks, capsys):
    with ranks.throwaway(3, spawn=True) as three:
        outcomes = three.run_to_exit(save_and_exit, 3)
    assert [outcome.exit_code for outcome in outcomes] == [1, 0, 0]
    assert "ranks [0] pickled their part" in capsys.readouterr().out
