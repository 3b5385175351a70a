"""One rank runs out of memory where the others have more transfers ahead than it can refuse."""

from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

import ep_layers as ep
from ep_layers.transport.forwarding.cpu import CpuForwarding
from ep_layers.transport.forwarding.cuda import CudaForwarding
from tests.backends import AT_2X2, on, on_ranks
from tests.dispatcher.judging import judge, judge_error
from tests.dispatcher.mistakes import CULPRIT, assert_same_error
from tests.reference import Case
from tests.transport.scenarios import fails_on_second_call, fresh_trip, shorten_timeout
from tests.trip import caught, make_dispatcher, modes

WORDS = f"rank {CULPRIT} ran out of memory (a test has taken it)"


@on_ranks(4)
@modes("dynamic static", on=AT_2X2)
def test_between_the_chunks_of_forwarding(env, case):
    trip = fresh_trip(env, case).run()
    step = (CudaForwarding, "_pack") if env.uses_kernels else (CpuForwarding, "_send_chunk")
    with fails_on_second_call(env, *step):
        error = caught(trip.run, trip.dispatcher.check)
    judge_error(env, error, ep.CapacityExceeded, WORDS)
    judge(env, trip.run())


class _Model:
    """Two layers on a group of their own, which have made one good step."""

    def __init__(self, env, case, run=torch.nn.Sequential.__call__):
        self.dispatcher = make_dispatcher(env, case, ep_group=env.fresh_group())
        sizes = 16, 32, self.dispatcher.num_experts, 2
        layers = [ep.EPMoELayer(*sizes, dispatcher=self.dispatcher) for _ in range(2)]
        self.layers, self.run = torch.nn.Sequential(*layers).to(env.device), run
        self._x = torch.randn(4, 16, device=env.device).roll(env.rank, 1).requires_grad_()
        self._expected = self.step()

    def step(self):
        self.layers.zero_grad()
        self.run(self.layers, self._x).sum().backward()
        self.dispatcher.check()
        return [weight.grad for weight in self.layers.parameters()]

    def assert_works(self):
        torch.testing.assert_close(self.step(), self._expected, rtol=0, atol=0)


@on_ranks(3)
@modes("dynamic static low_latency")
def test_in_a_recompute(env, case):
    for part, reentrant in ("experts", False), ("router", True):
        model = _Model(env, case, lambda *call, r=reentrant: checkpoint(*call, use_reentrant=r))
        with fails_on_second_call(env, getattr(model.layers[0], part), "forward"):
            judge_error(env, caught(model.step), ep.CapacityExceeded, WORDS)
        model.assert_works()


def _in_a_backward_pass(env, case, tries_again):
    model = _Model(env, case)

    def between_the_layers(grad):
        env.barrier()
        if env.rank == CULPRIT:
            raise torch.OutOfMemoryError
        if not tries_again:
            shorten_timeout(model.dispatcher, 0.5)

    def run(layers, x):
        hidden = layers[0](x)
        hidden.register_hook(between_the_layers)
        return layers[1](hidden)

    with mock.patch.object(model, "run", run):
        try:
            error = caught(model.step)
        except torch.OutOfMemoryError:
            error = None
    if tries_again:
        error = error or caught(model.step)
        model.assert_works()
    env.barrier()
    return error


@modes("dynamic static low_latency")
def test_in_a_backward_pass_outside_the_layers_the_others_name_the_rank(ranks, case):
    for error in ranks.run(_in_a_backward_pass, 3, case, tries_again=False)[:CULPRIT]:
        assert (error.kind, error.ranks) == (ep.PeerTimeout, [CULPRIT])
        assert "(combine backward)" in error.message


@on("cpu nccl")
def test_a_rank_that_starts_its_step_again_stops_the_others_too(ranks):
    errors = ranks.run(_in_a_backward_pass, 3, Case(), tries_again=True)
    words = f"rank {CULPRIT} is in dispatch, but rank 0 is in combine backward"
    assert_same_error(errors, ep.RankMismatch, [words])
