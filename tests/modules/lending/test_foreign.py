"""Experts in separate tensors are lent too, with their biases, adapters and gradient buffers."""

import pytest
import torch

import ep_layers as ep
from ep_layers.modules.experts.base import ForeignExperts
from ep_layers.modules.experts.matrices import Matrices, Parts
from ep_layers.modules.layer_call import LayerCall
from ep_layers.transport.caller import Caller
from tests.backends import on_ranks
from tests.modules import dense
from tests.modules.experts.foreign import Buffers
from tests.modules.lending.skewed import eager_to_lend

LOCAL, HIDDEN, WIDTH, RANK, TOKENS = 3, 32, 24, 8, 40
UP, DOWN = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)
SMALL = UP[:1], DOWN[:1], (RANK, HIDDEN), (2 * WIDTH, RANK), (RANK, WIDTH), (HIDDEN, RANK)


class Layer:
    def __init__(self, env, shift):
        def random(*shape):
            return (torch.randn(shape) / 4).to(env.device, torch.bfloat16).requires_grad_()

        torch.manual_seed(env.rank)
        lists = [[random(*shape) for _ in range(LOCAL)][::-1] for shape in (UP, DOWN)]
        self.buffers = [Buffers(tensors, torch.float32, 1, shift) for tensors in lists]
        self.small = [random(LOCAL, *shape) for shape in SMALL]
        matrices = Matrices(*map(Parts, lists, self.buffers), *self.small)
        self.experts = ForeignExperts(lambda: matrices, WIDTH, env.rank)
        self.x, self.weights = random(TOKENS, HIDDEN), random(TOKENS, 2)
        self.ids = torch.randint(LOCAL + 1, (TOKENS, 2)).to(env.device)
        self.dispatcher = ep.Dispatcher(LOCAL * env.num_ranks, env.group, transport=env.transport)
        self.caller = Caller(env.group, self.options)

    def options(self):
        return {}

    def step(self, slots):
        arguments = self.dispatcher, self.caller.site(), self.x, self.experts
        with eager_to_lend(), LayerCall(*arguments, redundant_experts=slots) as call:
            call.start_dispatch(self.x, self.ids, self.weights, overlap=False)
            call.run_experts(overlap=False)
            y = call.finish()
        y.backward(self.x.detach())
        self.dispatcher.check()
        sums = [torch.stack(each.values) for each in self.buffers]
        return [y, *sums, *(leaf.grad for leaf in (self.x, self.weights, *self.small))]


@on_ranks(4, "cpu peer")
@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
def test_the_results_are_those_without_lending(env, shift):
    layer = Layer(env, shift)
    results = zip(layer.step(slots=2), Layer(env, shift).step(slots=0), strict=True)
    for number, (have, want) in enumerate(results):
        dense.assert_near(have, want.cpu().double(), torch.bfloat16, f"result {number}")
    lent = layer.dispatcher.stats()["lending"]["nvlink_bytes"]
    assert sum(env.gather(lent)) > 3 * 8 * 3 * HIDDEN * WIDTH
