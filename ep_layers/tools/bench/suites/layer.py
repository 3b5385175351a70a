"""A whole layer on one rank: training steps, their memory, and decoding."""

import importlib.metadata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from ep_layers.dispatcher import Dispatcher
from ep_layers.modules.layer import EPMoELayer
from ep_layers.tools.bench.baselines import megatron
from ep_layers.tools.bench.cases import DECODING_TOKENS, DTYPES, LayerCase
from ep_layers.tools.bench.harness.ranks import BenchRanks, WrongResult
from ep_layers.tools.bench.harness.session import Session
from ep_layers.tools.bench.harness.timing import GRAPH_REPEAT_US, CapturedCalls, Operation
from ep_layers.tools.bench.report.results import OURS, Figures, measured

# Of the difference's norm. Rounding to bf16 gives a third of this, and a near tie that another
# router breaks the other way adds a little.
_TOLERANCE = 3e-2
_DECODING_CALLS = 16
_HOST_SAMPLES = 5
_PROFILED_STEPS = 3
_COMPILE_SECONDS = 120
_MODES = ("low_latency", "normal")

_Session = Session[LayerCase]


def run(session: _Session) -> None:
    args = session.args

    @cache
    def bytes_per_us() -> float:
        num_bytes = 1 << (31 if session.ranks.on_gpu else 26)  # far more than a cache holds
        return num_bytes / replace(session.timer, repeat_us=GRAPH_REPEAT_US).copy_time_us(num_bytes)

    session.measure("training", _training, session.results)
    cases = session.cases_with("training")
    for mode in _MODES if args.suite else ():
        session.measure(f"decoding_{mode}", partial(_decoding, mode, bytes_per_us), cases)
    if args.against:
        session.measure("megatron", _megatron, cases, args.timeout + _COMPILE_SECONDS)
    if args.profile:  # after all timing, since a profiler leaves its hooks on every launch
        session.measure("profile", _profile, cases)


@dataclass(frozen=True)
class TrainingStep:
    """A layer's training step. It returns the gradients, and accumulates them nowhere."""

    forward: Callable[[Tensor], Tensor]
    x: Tensor
    grad: Tensor
    leaves: Sequence[Tensor]  # what gets a gradient besides x

    def __call__(self) -> tuple[Tensor, ...]:
        y = self.forward(self.x)
        return y.detach(), *torch.autograd.grad(y, [self.x, *self.leaves], self.grad)

    def in_flight(self) -> tuple[Tensor, Tensor]:
        """A new x, and a scalar that keeps its graph alive without the output.

        The output's grad_fn would not do: that of a Python function may not own its node.
        """
        x = self.x.clone()
        return x, self.forward(x).sum()

    def kept_bytes(self) -> int | None:
        """What one more micro-batch in flight holds for backward, its x included."""
        if not self.x.is_cuda:
            return None
        held, levels = [], []
        for _ in range(2):
            held.append(self.in_flight())
            torch.cuda.synchronize()
            levels.append(torch.cuda.memory_allocated())
        return levels[1] - levels[0]


class LayerInputs:
    """The weights and inputs of one case, which all implementations share."""

    def __init__(self, session: _Session, case: LayerCase) -> None:
        self.case, self.ranks, self._transport = case, session.ranks, session.args.transport
        self.dtype: torch.dtype = getattr(torch, DTYPES[case.dtype])
        sizes, device = (case.hidden, case.width, case.experts, case.top_k), self.ranks.device
        self._new_layer = partial(
            EPMoELayer, *sizes, device=device, dtype=self.dtype, transport=self._transport
        )
        torch.manual_seed(0)
        self.unfused = self._new_layer(fused=False)
        self.matrices = [weight.detach() for weight in self.unfused.experts.parameters()]
        self.x = self.random(case.tokens, case.hidden).requires_grad_()
        self.grad = self.random(case.tokens, case.hidden)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.ranks.device)

    def layer(self, **options: Any) -> EPMoELayer:
        layer = self._new_layer(**options)
        layer.load_state_dict(self.unfused.state_dict(), assign=True)
        return layer

    def step(self, layer: EPMoELayer, *routes: Tensor) -> TrainingStep:
        if not routes:
            return TrainingStep(layer, self.x, self.grad, list(layer.parameters()))
        leaves = [routes[1], *layer.experts.parameters()]
        return TrainingStep(lambda x: layer(x, *routes), self.x, self.grad, leaves)

    def routes(self, skewed: bool) -> tuple[Tensor, Tensor]:
        """A router names an expert once a token at most, so it cannot give one half the rows."""
        case = self.case
        scores, topk_idx = self.random(case.tokens, case.experts).float().topk(case.top_k)
        if skewed and case.experts > 1:
            topk_idx = torch.randint_like(topk_idx, 1, case.experts)
            topk_idx.view(-1)[::2] = 0
        return topk_idx, scores.softmax(dim=1).requires_grad_()

    def gemms(self) -> Operation:
        """The six GEMMs of a step, with the rows spread evenly over the experts."""
        case, (gate_up, down) = self.case, self.matrices
        num_rows = -(-case.tokens * case.top_k // case.experts)
        rows, grad_out, hidden, grad_gate_up = (
            self.random(case.experts, num_rows, width)
            for width in (case.hidden, case.hidden, case.width, 2 * case.width)
        )

        def gemms() -> None:
            torch.bmm(rows, gate_up.mT)
            torch.bmm(hidden, down.mT)
            torch.bmm(grad_out, down)
            torch.bmm(grad_out.mT, hidden)
            torch.bmm(grad_gate_up, gate_up)
            torch.bmm(grad_gate_up.mT, rows)

        return gemms

    def decoder(self, mode: str) -> EPMoELayer:
        most = max(DECODING_TOKENS)
        layer = self.layer()
        layer.dispatcher = Dispatcher(
            self.case.experts,
            mode=mode,
            transport=self._transport,
            max_tokens_per_rank=most,
            max_recv_rows=most * self.case.top_k,
        )
        return layer


def check_close(
    name: str, results: Iterable[Tensor], references: Iterable[Tensor], source: str = "fused=False"
) -> None:
    """An output and then gradients, against those that `source` gave."""
    for number, (got, wanted) in enumerate(zip(results, references, strict=True)):
        what = f"gradient {number} of shape {list(wanted.shape)}" if number else "output"
        if got.shape != wanted.shape:
            raise WrongResult(f"{name}: the {what} has shape {list(got.shape)}")
        error, size = (
            float(torch.linalg.vector_norm(tensor, dtype=torch.float32))
            for tensor in (got - wanted, wanted)
        )
        if not error <= _TOLERANCE * size:
            raise WrongResult(
                f"{name}: the {what} is {error:.3g} away from {source}'s, of norm {size:.3g}"
            )


def _checked_steps(inputs: LayerInputs, variants: bool) -> dict[str, Operation]:
    layer, unfused = inputs.layer(), inputs.step(inputs.unfused)
    steps: dict[str, Operation] = {"bmm": inputs.gemms()}

    def add(name: str, step: TrainingStep, reference: TrainingStep) -> None:
        check_close(name, step(), reference())
        steps[name] = step

    add(OURS, inputs.step(layer), unfused)
    steps["unfused"] = unfused
    if variants:
        # Padded segments make one rank dispatch its rows, as several ranks do, and not gather them.
        for name, again in ("dispatched", False), ("recompute", True):
            variant = inputs.layer(expert_alignment=2, recompute_dispatch=again)
            add(name, inputs.step(variant), unfused)
        for name, skewed in (("even_routes", False), ("skewed_routes", True)):
            routes = inputs.routes(skewed)
            add(name, inputs.step(layer, *routes), inputs.step(inputs.unfused, *routes))
    return steps


def _time_steps(session: _Session, steps: dict[str, Operation]) -> Figures:
    timer, figures = session.timer, {}
    for name, times in timer.rounds_us(steps).items():
        own: Figures = {"step_us": median(times), "rounds_us": times}
        figures[name] = own
        if isinstance(step := steps[name], TrainingStep):
            own["kept_bytes"] = step.kept_bytes()
        if session.args.profile:
            own["host_us"] = timer.host_us(step, _HOST_SAMPLES, calls=1, lead_in=False)
    return figures


def _training(session: _Session, case: LayerCase) -> Figures:
    inputs = LayerInputs(session, case)
    return _time_steps(session, _checked_steps(inputs, session.args.suite))


def _megatron(session: _Session, case: LayerCase) -> Figures:
    """Its figures, and our time in the same rounds."""

    def forward(layer: torch.nn.Module, x: Tensor) -> Tensor:
        return layer(x.unsqueeze(1))[0].squeeze(1)

    inputs = LayerInputs(session, case)
    megatron.start()
    steps: dict[str, Operation] = {OURS: inputs.step(inputs.layer())}
    for name in megatron.DISPATCHERS:
        layer = megatron.build_layer(case, inputs.unfused, name)
        leaves = list(layer.parameters())
        steps[name] = step = TrainingStep(partial(forward, layer), inputs.x, inputs.grad, leaves)
        # The output and x's gradient: its parameters are laid out differently.
        check_close(f"megatron ({name})", step()[:2], inputs.step(inputs.unfused)()[:2])
    figures = _time_steps(session, steps)
    best = min(megatron.DISPATCHERS, key=lambda name: figures[name]["step_us"])
    return figures[best] | {
        "dispatcher": best,
        "our_step_us": figures[OURS]["step_us"],
        "version": importlib.metadata.version("megatron-core"),
    }


@torch.no_grad()
def _decoding_graph(
    inputs: LayerInputs, layer: EPMoELayer, num_tokens: int
) -> tuple[CapturedCalls[Tensor], Tensor]:
    """A checked graph and its tokens. Each call has its own, or small experts would stay cached."""
    num_calls = _DECODING_CALLS if inputs.ranks.on_gpu else 2
    tokens = inputs.random(num_calls, num_tokens, inputs.case.hidden)
    graph = CapturedCalls(inputs.ranks, lambda number: layer(tokens[number]), num_calls)
    tokens.normal_()
    graph.replay()
    layer.dispatcher.check()
    check_close(f"decoding at T={num_tokens}", [graph.result], [inputs.unfused(tokens[-1])])
    return graph, tokens


@torch.no_grad()
def _decoding(
    mode: str, bytes_per_us: Callable[[], float], session: _Session, case: LayerCase
) -> Figures:
    inputs, timer = LayerInputs(session, case), replace(session.timer, repeat_us=GRAPH_REPEAT_US)
    expert_us = sum(weight[0].nbytes for weight in inputs.matrices) / bytes_per_us()
    layer, steps = inputs.decoder(mode), []
    for num_tokens in DECODING_TOKENS:
        graph, tokens = _decoding_graph(inputs, layer, num_tokens)
        routes = inputs.unfused.router(tokens).topk_idx.cpu()
        hit = fmean(len(of_call.unique()) for of_call in routes)
        step = {"tokens": num_tokens, "step_us": timer.time_us(graph.replay) / graph.num_calls}
        steps.append(step | {"experts_hit": hit, "read_us": hit * expert_us})
        layer.dispatcher.check()
    return {"steps": steps}


def _profile(session: _Session, case: LayerCase) -> Figures:
    """The kernels of each kind of step. On CPU, its operators."""
    inputs, ranks = LayerInputs(session, case), session.ranks
    steps = _checked_steps(inputs, session.args.suite)
    names = ("bmm", OURS, "unfused", "skewed_routes")
    figures = {name: _kernels(steps[name], ranks) for name in names if name in steps}
    if modes := [mode for mode in _MODES if measured(session.results[case], f"decoding_{mode}")]:
        layer = inputs.decoder(modes[0])
        with torch.no_grad():
            for num_tokens in min(DECODING_TOKENS), max(DECODING_TOKENS):
                graph, _ = _decoding_graph(inputs, layer, num_tokens)
                figures[f"decoding_{num_tokens}"] = _kernels(graph.replay, ranks, graph.num_calls)
    return figures


def _kernels(operation: Operation, ranks: BenchRanks, steps_per_call: int = 1) -> list[Figures]:
    kinds = torch.profiler.ProfilerActivity
    operation()
    ranks.synchronize()
    with torch.profiler.profile(activities=[kinds.CUDA if ranks.on_gpu else kinds.CPU]) as profiler:
        for _ in range(_PROFILED_STEPS):
            operation()
        if ranks.on_gpu:
            torch.cuda.synchronize()
    num_steps = _PROFILED_STEPS * steps_per_call
    kernels = []
    for event in profiler.key_averages():
        if (event.device_type == torch.autograd.DeviceType.CUDA) == ranks.on_gpu:
            us = event.self_device_time_total if ranks.on_gpu else event.self_cpu_time_total
            kernels.append(
                {"name": event.key, "calls": event.count / num_steps, "us": us / num_steps}
            )
    return sorted(kernels, key=lambda kernel: -kernel["us"])
