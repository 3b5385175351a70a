"""Runs a layer on one rank's share of a Case, and compares all that it gives with `definition`."""

import dataclasses
import operator

import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ep_layers as ep
from tests.modules import definition, dense


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple[int, ...] = (16,)  # dealt to the ranks, round and round
    hidden: int = 64
    width: int = 40
    local_experts: int = 2
    top_k: int = 2
    dtype: torch.dtype = torch.bfloat16
    autocast: bool = False  # weights and x stay float32
    routing: str = "router"  # or "replayed", "given", "first_two", "five_and_eleven"
    padding: bool = False
    losses: bool = True
    alignment: int = 1
    static: bool = False
    reentrant: bool | None = None  # the style of activation checkpointing, if any
    saved: tuple[str, ...] = ()  # the operators that a selective checkpoint saves

    def __repr__(self):
        changed = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed) or "default"


LOSSES = {"aux_loss_coeff": 0.7, "z_loss_coeff": 0.3}  # so large as to show even in bfloat16


def saving(names):
    """A checkpoint's `context_fn` that saves these operators, named as "aten.mm.default"."""
    operators = [operator.attrgetter(name)(torch.ops) for name in names]
    return lambda: create_selective_checkpoint_contexts(operators)


class Trial:
    """A layer with known weights, and seeded inputs for any rank and step."""

    def __init__(self, env, case, seed=0, **options):
        self.env, self.case, self.seed = env, case, seed
        self.num_experts = case.local_experts * env.num_ranks
        self.dtype = torch.float32 if case.autocast else case.dtype
        self.losses = LOSSES if case.losses else {}
        if case.static:
            most = max(case.tokens)
            rows = env.num_ranks * most * case.top_k + case.local_experts * case.alignment + 3
            options |= {"max_tokens_per_rank": most, "max_recv_rows": rows}
        self.layer = ep.EPMoELayer(
            case.hidden,
            case.width,
            self.num_experts,
            case.top_k,
            ep_group=env.group,
            renormalize=True,
            device=env.device,
            dtype=self.dtype,
            transport=env.transport,
            expert_alignment=case.alignment,
            **self.losses | options,
        )
        weights = dense.random_weights(case.hidden, case.width, self.num_experts, seed)
        self.weights = {name: weight.to(self.dtype) for name, weight in weights.items()}
        self.layer.load_state_dict(self.weights)

    def inputs(self, rank, step=0):
        case = self.case
        generator = torch.Generator().manual_seed(1 + rank + 10 * step + 1000 * self.seed)
        count = case.tokens[rank % len(case.tokens)]
        x, grad = torch.randn(2, count, case.hidden, generator=generator)
        inputs = {"x": x.to(self.dtype), "grad": grad.to(case.dtype)}
        ids = torch.randint(-1, self.num_experts, (count, case.top_k), generator=generator)
        ids[:1] = -1
        ids[1:2] = self.num_experts - 1
        if case.routing == "first_two":
            ids[:] = torch.arange(case.top_k) % 2
        if case.routing == "five_and_eleven":
            ids[:] = -1
            ids[:5, 0], ids[5:, 0] = 0, 2
        if case.routing != "router":
            inputs["ids"] = ids.int() if case.routing == "replayed" else ids
        if case.routing in ("given", "five_and_eleven"):
            given = torch.rand(ids.shape, generator=generator)
            inputs["given"] = given.masked_fill(ids < 0, torch.nan).to(self.dtype)
        if case.padding:  # the last rank has nothing else
            last = rank == self.env.num_ranks - 1 > 0
            inputs["padding"] = torch.rand(count, generator=generator) < (2 if last else 0.3)
            inputs["x"][inputs["padding"]] = torch.nan
        return inputs

    def device_inputs(self, step=0):
        inputs = self.inputs(self.env.rank, step)
        return {
            name: value.to(self.env.device).requires_grad_(name in ("x", "given"))
            for name, value in inputs.items()
        }

    def forward(self, inputs):
        def call(x):
            routes = inputs.get("ids"), inputs.get("given")
            return self.layer(x, *routes, padding_mask=inputs.get("padding"))

        case = self.case
        with torch.autocast(self.env.device.type, case.dtype, enabled=case.autocast):
            if case.reentrant is None:
                return call(inputs["x"])
            options = {"context_fn": saving(case.saved)} if case.saved else {}
            return checkpoint(call, inputs["x"], use_reentrant=case.reentrant, **options)

    def run(self, step=0):
        self.layer.zero_grad()
        inputs = self.device_inputs(step)
        y = self.forward(inputs)
        y.backward(inputs["grad"])
        self.compare({step: (inputs, y)})

    def compare(self, calls, aux_scale=1.0):
        """`calls` has the inputs and output, by step, of all that the gradients and stats cover."""
        env, case, layer = self.env, self.case, self.layer
        ep.check(layer)
        assert layer.dispatcher.transport == env.transport
        weights = definition.leaves(self.weights)
        # Without DDP, the router's gradient comes from this rank's tokens alone.
        others = weights | {"router.weight": weights["router.weight"].detach()}
        stats = []
        for step, (inputs, y) in calls.items():
            for rank in range(env.num_ranks):
                theirs = {name: value[None] for name, value in self.inputs(rank, step).items()}
                floats = definition.leaves({n: theirs[n] for n in ("x", "given") if n in theirs})
                state = weights if rank == env.rank else others
                routes = theirs.get("ids"), theirs.get("padding"), floats.get("given")
                want, found = definition.layer(state, floats["x"], case.top_k, self.losses, *routes)
                auxiliary = aux_scale * definition.auxiliary_loss(found, self.losses)
                ((want * theirs["grad"]).sum() + auxiliary).backward()
                if rank == env.rank:
                    stats.append(found)
                    assert y.dtype == case.dtype
                    dense.assert_near(y, want[0], case.dtype, f"step {step}: y")
                    for name, leaf in floats.items():
                        what = f"step {step}: {name}.grad"
                        dense.assert_near(inputs[name].grad, leaf.grad[0], case.dtype, what)

        for name, parameter in layer.named_parameters():
            if name == "router.weight" and "given" in inputs:
                assert parameter.grad is None
                continue
            want = dense.own_part(name, weights[name].grad, env.rank, env.num_ranks)
            dense.assert_near(parameter.grad, want, case.dtype, f"{name}.grad")
            if name != "router.weight":
                idle = ~want.flatten(1).any(1)
                assert not parameter.grad.cpu()[idle].any(), f"{name}.grad of an idle expert"

        have = ep.router_stats(layer)[""]
        want = {name: torch.stack([each[name] for each in stats]) for name in stats[0]}
        assert have["tokens_per_expert"].tolist() == want.pop("tokens_per_expert").sum(0).tolist()
        for name, losses in want.items():
            dense.assert_near(have[name], losses.mean(), torch.float32, name)


def poison(device):
    """Fill the allocator's free memory with NaN."""
    sizes = [2**power for power in range(8, 20) for _ in range(8)] + [2**22]
    held = [torch.full((size,), 0xFF, dtype=torch.uint8, device=device) for size in sizes]
    del held


class Scaling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(2, 32))

    def forward(self, got):
        return got.tokens * self.weight.repeat_interleave(got.tokens_per_expert, dim=0)


def with_many_options(env, custom, **options):
    """A layer with a shared expert, and with `Scaling` for its experts if `custom`."""
    torch.manual_seed(0)
    options |= {"shared_ffn_hidden_size": 8, "experts": Scaling() if custom else None}
    where = {"ep_group": env.group, "transport": env.transport}
    return ep.EPMoELayer(32, 16, 2 * env.num_ranks, 2, **where, **options).to(env.device)
