"""A layer in FP8, whose errors are held against those of the recipe in recipe.py."""

import contextlib
import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import ep_layers as ep
from ep_layers.modules.experts import emulated, fp8_gemms
from ep_layers.modules.experts.kernel_choice import runs_hopper_kernels
from tests.modules import definition
from tests.modules.fp8 import recipe
from tests.modules.options import whole_state

FP8 = {"expert_precision": "fp8_block128"}
TOP_K = 2
MARGIN = 1.2


@contextlib.contextmanager
def no_fallback(device):
    """Fails if Hopper emulates, or if the experts have to cast what a transfer brought them."""
    carried_by = fp8_gemms.carried_by

    def carried(tensor):
        rows = carried_by(tensor)
        assert rows is not None
        return rows

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(fp8_gemms, "carried_by", carried))
        if runs_hopper_kernels(device):
            fail = {"side_effect": AssertionError("emulated")}
            stack.enter_context(mock.patch.object(emulated.EmulatedSegments, "__init__", **fail))
        yield


@contextlib.contextmanager
def weight_casts():
    """Gives a list, with the copies that each cast of a projection has made."""
    made, cast = [], fp8_gemms.Fp8Source._cast

    def record(*args):
        pair = cast(*args)
        made.append([StorageWeakRef(c.values.untyped_storage()) for c in pair if c])
        return pair

    with mock.patch.object(fp8_gemms.Fp8Source, "_cast", record):
        yield made


def alive(made):
    return sum(not copy.expired() for copies in made for copy in copies)


@dataclasses.dataclass
class Run:
    """Most routes go to the first rank, and the last expert gets none."""

    env: object
    options: dict = dataclasses.field(default_factory=dict)
    tokens: tuple[int, ...] = (150, 0, 61, 40)
    hidden: int = 256
    width: int = 128
    dtype: torch.dtype = torch.bfloat16  # of the parameters and x; float32 runs under autocast

    def __post_init__(self):
        env, self.activation = self.env, self.options.get("activation", "swiglu")
        self.num_experts = max(2 * env.num_ranks, 4)
        sizes = self.hidden, self.width, self.num_experts, TOP_K
        self.state = whole_state({"activation": self.activation}, torch.bfloat16, sizes)
        self.state = {name: weight / 2 for name, weight in self.state.items()}
        where = {"ep_group": env.group, "transport": env.transport, "timeout": 30}
        where |= {"ranks_per_node": env.ranks_per_node, "device": env.device, "dtype": self.dtype}
        self.layer = ep.EPMoELayer(*sizes, **where | FP8 | self.options)
        self.layer.load_state_dict(self.state)

    def inputs(self, rank, step=0):
        generator = torch.Generator().manual_seed(1 + rank + 10 * step)
        count = self.tokens[rank % len(self.tokens)]
        x, grad = torch.randn(2, count, self.hidden, generator=generator)
        # Blocks of different magnitudes, so that a scale in the wrong place shows.
        spread = torch.rand(2, count, self.hidden // 128, generator=generator).mul(-2).exp2()
        x, grad = torch.stack([x, grad * 1e-4]) * spread.repeat_interleave(128, 2)
        odds = torch.ones(count, self.num_experts - 1).index_fill(1, torch.arange(2), 5)
        ids = (torch.rand(odds.shape, generator=generator) ** (1 / odds)).topk(TOP_K).indices
        ids[::7, 1] = -1
        return x.bfloat16(), ids, grad.bfloat16()

    def device_inputs(self, step=0):
        x, ids, grad = (part.to(self.env.device) for part in self.inputs(self.env.rank, step))
        return x.to(self.dtype).requires_grad_(), ids, grad

    def step(self, call=None, step=0):
        """The output and all gradients."""
        self.layer.zero_grad()
        x, ids, grad = self.device_inputs(step)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.dtype == torch.float32):
            y = (self.layer if call is None else call)(x, ids)
        y.backward(grad)
        return self.results(x, y)

    def results(self, x, y):
        ep.check(self.layer)
        grads = {name: p.grad for name, p in self.layer.named_parameters() if p.requires_grad}
        return {"y": y.detach(), "x": x.grad, **grads}

    def reference(self, linear, step):
        """Of all ranks together. Each rank's router has a gradient of its own."""
        inputs = [self.inputs(rank, step) for rank in range(self.env.num_ranks)]
        state = definition.leaves(self.state)
        routers = [state["router.weight"].detach().clone().requires_grad_() for _ in inputs]
        x, ids, grad = map(torch.cat, zip(*inputs, strict=True))
        x = x.double().requires_grad_()
        weights = [
            definition.route({"router.weight": router}, part[None], TOP_K, {}, each[1][None])[1][0]
            for router, part, each in zip(
                routers, x.split([len(each[0]) for each in inputs]), inputs, strict=True
            )
        ]
        names = [name for name in state if name.startswith("experts.")]
        matrices = map(state.get, names)
        y = recipe.experts(linear, x, ids, torch.cat(weights), *matrices, self.activation)
        y.backward(grad.double())
        found = {"y": y.detach(), "x": x.grad, **{name: state[name].grad for name in names}}
        return found | {"router.weight": torch.cat([router.grad for router in routers])}

    def judge(self, results, step=0):
        """Returns, on the first rank, each error as a multiple of the recipe's."""
        everyone, ratios = self.env.gather(results), {}
        if self.env.rank:
            return None
        exact, theirs = (self.reference(f, step) for f in (F.linear, recipe.Blockwise.apply))
        for name in results:
            ours = torch.cat([each[name] for each in everyone]).double()
            allowed = (theirs[name] - exact[name]).norm()
            assert allowed < 0.1 * exact[name].norm()
            ratios[name] = float((ours - exact[name]).norm() / allowed)
            if name.startswith("experts."):
                assert not ours[-1].any(), f"{name} has a gradient for an expert with no rows"
        # The lower limit fails a layer that computes in 16 bits.
        assert all(0.5 < ratio <= MARGIN for ratio in ratios.values()), (self.options, ratios)
        return ratios

    def check(self, call=None, step=0):
        with no_fallback(self.env.device):
            results = self.step(call, step)
        self.judge(results, step)
        return results


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
