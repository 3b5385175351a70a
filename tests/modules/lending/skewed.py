"""A layer that lends, on routes with hot experts, beside the dense layer in float64."""

import contextlib
import dataclasses
from unittest import mock

import torch

import ep_layers as ep
from ep_layers.modules.lending import rule
from tests.modules import definition, dense
from tests.modules.options import whole_state

TOP_K = 2


def eager_to_lend(rows=2):
    """Layers that first run in this block lend from that many rows, so that tests stay small."""
    return mock.patch.dict(rule.MIN_ROWS, cpu=rows, cuda=rows)


@dataclasses.dataclass
class Skewed:
    """With `given`, most routes go to the first rank in even steps, and to the last in odd ones."""

    env: object
    options: dict = dataclasses.field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    tokens: tuple[int, ...] = (40, 0, 23, 31)
    hidden: int = 32
    width: int = 24
    local_experts: int = 3
    given: bool = True
    seed: int = 0

    def __post_init__(self):
        env, self.num_experts = self.env, self.local_experts * self.env.num_ranks
        sizes = self.hidden, self.width, self.num_experts, TOP_K
        options = {"redundant_experts": 2} | self.options
        plain = {name: value for name, value in options.items() if name != "dispatcher"}
        self.state = whole_state(plain, self.dtype, sizes)
        for name in self.state:
            self.state[name] = self.state[name].roll(self.seed, 0)
        if not self.given:  # with the tokens' offset, the router then favours two experts
            self.state["router.weight"][:2] += 0.1
        if "dispatcher" not in options:
            options |= {"ep_group": env.group, "transport": env.transport, "timeout": 30}
            options["ranks_per_node"] = env.ranks_per_node
        self.layer = ep.EPMoELayer(*sizes, device=env.device, dtype=self.dtype, **options)
        self.layer.load_state_dict(self.state)

    def inputs(self, rank, step):
        generator = torch.Generator().manual_seed(1 + rank + 10 * step + 1000 * self.seed)
        count = self.tokens[rank % len(self.tokens)]
        x, grad = torch.randn(2, count, self.hidden, generator=generator)
        inputs = {"x": (x + 0.5).to(self.dtype), "grad": grad.to(self.dtype)}
        if self.given:
            ids = torch.randint(-1, self.num_experts, (count, TOP_K), generator=generator)
            hot = torch.randint(self.local_experts, ids.shape, generator=generator)
            hot = self.num_experts - 1 - hot if step % 2 else hot
            inputs["ids"] = hot.where(torch.rand(ids.shape, generator=generator) < 0.7, ids)
        return inputs

    def device_inputs(self, step=0):
        made = self.inputs(self.env.rank, step).items()
        return {name: t.to(self.env.device).requires_grad_(name == "x") for name, t in made}

    def run(self, step=0, call=None):
        """A training step, compared with the definition. Returns its output and gradients."""
        self.layer.zero_grad()
        inputs = self.device_inputs(step)
        with eager_to_lend():
            y = (self.layer if call is None else call)(inputs["x"], inputs.get("ids"))
        y.backward(inputs["grad"])
        self.compare(step, inputs, y)
        return [y, inputs["x"].grad, *(parameter.grad for parameter in self.layer.parameters())]

    def compare(self, step, inputs, y, dtype=None):
        env, layer, dtype = self.env, self.layer, dtype or y.dtype
        ep.check(layer)
        assert layer.dispatcher.transport == env.transport
        state = definition.leaves(self.state)
        # Without DDP, only the experts get gradients from other ranks' tokens.
        others = {n: w if n.startswith("experts.") else w.detach() for n, w in state.items()}
        for rank in range(env.num_ranks):
            theirs = {name: value[None] for name, value in self.inputs(rank, step).items()}
            x, weights = theirs["x"].double().requires_grad_(), [others, state][rank == env.rank]
            want, stats = definition.layer(weights, x, TOP_K, self.options, theirs.get("ids"))
            loss = (want * theirs["grad"]).sum() + definition.auxiliary_loss(stats, self.options)
            loss.backward()
            if rank == env.rank:
                dense.assert_near(y, want[0], dtype, "y")
                dense.assert_near(inputs["x"].grad, x.grad[0], dtype, "x.grad")
        for name, parameter in layer.named_parameters():
            if parameter.requires_grad:
                want = dense.own_part(name, state[name].grad, env.rank, env.num_ranks)
                dense.assert_near(parameter.grad, want, dtype, f"{name}.grad")

    def rows(self):
        """Since the last read, each rank's rows without lending, and those that it has run."""
        stats = self.env.gather(ep.router_stats(self.layer)[""])
        routed = sum(each["tokens_per_expert"] for each in stats).view(len(stats), -1).sum(1)
        computed = [int(each["rows_computed"]) for each in stats]
        dropped = sum(int(each.get("dropped_routes", 0)) for each in stats)
        assert sum(computed) == routed.sum() - dropped
        return routed.tolist(), computed

    def assert_relieved(self):
        before, after = self.rows()
        assert max(after) < 0.8 * max(before), (before, after)


@contextlib.contextmanager
def never_waiting(env):
    """On the peer transport, a synchronization by PyTorch raises."""
    if env.backend == "peer":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if env.backend == "peer":
            torch.cuda.set_sync_debug_mode("default")
