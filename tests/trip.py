"""What a rank does in the Dispatcher's tests.

Bodies return what they saw, and the test's own process judges it: an assertion that fails on one
rank would leave the others waiting.
"""

import contextlib
import logging.handlers
import os
import time
import types
from typing import NamedTuple
from unittest import mock

import torch

import ep_layers as ep
from ep_layers import kernels
from tests.backends import FURTHER_CPU_LAYOUTS, ONE_NODE, on_rows, row
from tests.reference import NAN, Case, World

# With room for any routing of the default Case on 4 ranks, so that one Dispatcher serves all seeds.
STATIC = Case(max_recv_rows=128)
LOW_LATENCY = Case(mode="low_latency", max_tokens=16)
HOOKED = LOW_LATENCY.but(hooks=True)

_MODES = {
    "dynamic": Case(),
    "static": STATIC,
    "low_latency": LOW_LATENCY,
    "low_latency_hooks": HOOKED,
}
EVERY_MODE = " ".join(_MODES)
STATIC_MODES = "static low_latency low_latency_hooks"
START_MODES = "dynamic static low_latency"  # for tests that call start_* anyway


def modes(names, on=ONE_NODE, low_latency_on="peer"):
    """Gives the test a `case` in each of these modes, on these backends.

    Only on `peer` does low-latency mode have kernels of its own, and a blocking call that differs
    from a start and its hook. The further CPU layouts take one mode each, in turn.
    """
    normal = [name for name in names.split() if _MODES[name].mode == "normal"]
    further = [backend for backend in on.split() if backend in FURTHER_CPU_LAYOUTS.split()]
    others = [backend for backend in on.split() if backend not in further]
    backends = {
        name: " ".join(others + further[turn :: len(normal)]) for turn, name in enumerate(normal)
    }
    rows = [
        row(backends.get(name, low_latency_on), _MODES[name], id=name) for name in names.split()
    ]
    return on_rows("case", *rows)


# Seconds. A test whose kernels never meet costs this much.
_TIMEOUTS = {"cpu": 120, "nccl": 30, "peer": 8}


def make_dispatcher(env, case, **options):
    """A Dispatcher for `case`. Tests leave it open, so that the group stays connected."""
    group = options.setdefault("ep_group", env.group)
    world = World(case, 1 if group is None else group.size())
    defaults = {
        "transport": env.transport,
        "ranks_per_node": env.ranks_per_node,
        "expert_alignment": case.alignment,
        "num_sms": case.num_sms,
        "timeout": _TIMEOUTS[env.backend],
        "mode": case.mode,
        "quantization": case.quantization,
        "dequantize": case.dequantize,
    }
    if case.static:
        defaults |= {"max_recv_rows": world.max_recv_rows, "max_tokens_per_rank": world.max_tokens}
    return ep.Dispatcher(world.num_experts, **defaults | options)


def _place(tensor, strides, device):
    """The tensor on the device with these strides, and junk in the gaps."""
    junk = NAN if tensor.is_floating_point() else 10**9
    *outer, last = tensor.shape

    def buffer(*shape):
        return torch.full(shape, junk, dtype=tensor.dtype, device=device)

    match strides:
        case "contiguous":
            return tensor.to(device)
        case "every_other":
            view = buffer(*outer, 2 * last)[..., ::2]
        case "wide_rows":
            view = buffer(*outer, last + 8)[..., :last]
        case "transposed":
            view = buffer(last, *outer).t()
        case "misaligned":
            view = buffer(tensor.numel() + 1)[1:].view(tensor.shape)
    return view.copy_(tensor).detach()


class Trip:
    """One rank's dispatch, combine and backward of a Case, in steps that tests can interleave."""

    def __init__(self, env, case, dispatcher=None, *, backward=True):
        self.case = case
        self.dispatcher = dispatcher or make_dispatcher(env, case)
        group = self.dispatcher.group
        rank, num_ranks = (group.rank(), group.size()) if group is not None else (0, 1)
        self.inputs = {
            name: _place(tensor, case.strides, env.device)
            for name, tensor in World(case, num_ranks).inputs(rank).items()
        }
        self.leaves = ["topk_weights", "rows", *["x"] * case.dequantize] if backward else []
        for name in self.leaves:
            self.inputs[name].requires_grad_()
        self.grads = {}

    def dispatch_args(self):
        return self.inputs["x"], self.inputs["ids"], self.inputs["topk_weights"]

    def combine_args(self):
        weights = [self.got.weights] if self.case.weighted else []
        return self.inputs["rows"], self.got.plan, *weights

    def call_dispatch(self, *args):
        dispatcher = self.dispatcher
        return dispatcher.start_dispatch(*args)() if self.case.hooks else dispatcher.dispatch(*args)

    def call_combine(self, *args):
        dispatcher = self.dispatcher
        return dispatcher.start_combine(*args)() if self.case.hooks else dispatcher.combine(*args)

    def dispatch(self):
        switch = {} if self.case.tma else {"EP_LAYERS_DISABLE_TMA": "1"}
        with mock.patch.dict(os.environ, switch) if switch else contextlib.nullcontext():
            self.got = self.call_dispatch(*self.dispatch_args())
        return self

    def combine(self):
        self.y = self.call_combine(*self.combine_args())
        return self

    def forward(self):
        return self.dispatch().combine()

    def backward(self):
        outputs = {"grad_y": self.y}
        if self.case.dequantize:
            outputs["grad_tokens"] = self.got.tokens
        wanted = {name: self.inputs[name] for name in self.leaves}
        if self.case.weighted:
            wanted["weights"] = self.got.weights
        else:
            outputs["grad_weights"] = self.got.weights
        grads = torch.autograd.grad(
            list(outputs.values()), list(wanted.values()), [self.inputs[name] for name in outputs]
        )
        self.grads = {f"{name}.grad": grad for name, grad in zip(wanted, grads, strict=True)}
        return self

    def run(self):
        return self.forward().backward() if self.leaves else self.forward()

    def tensors(self):
        """The results by name, where they lie, without waiting for them."""
        names = ("tokens", "scales", "weights", "tokens_per_expert", "offsets")
        found = {name: getattr(self.got, name) for name in names} | {"y": self.y} | self.grads
        return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}

    def result(self):
        """What World.compare takes. Raises whatever the Dispatcher has to report."""
        self.dispatcher.check()
        return {name: tensor.to("cpu", copy=True) for name, tensor in self.tensors().items()}


def round_trip(env, case, backward=True):
    trip = Trip(env, case, backward=backward)
    before = kernels.launch_count() if env.uses_kernels else 0
    with torch.set_grad_enabled(backward):
        result = trip.run().result()
    assert trip.dispatcher.transport == env.transport
    if env.uses_kernels:
        assert kernels.launch_count() - before >= (4 if backward else 2)

    assert not differing(trip.inputs, World(case, env.num_ranks).inputs(env.rank))

    got = trip.got
    assert isinstance(got, ep.Dispatched)
    assert isinstance(got.plan, ep.Plan)
    assert (got.plan.num_tokens, got.plan.top_k) == case.shape(env.rank)
    assert got.plan.num_rows == len(got.tokens)
    assert {tensor.device for tensor in trip.tensors().values()} == {env.device}
    if not case.static:
        assert got.tokens_per_expert_cpu.device.type == "cpu"
        assert got.tokens_per_expert_cpu.tolist() == result["tokens_per_expert"].tolist()
    else:
        assert got.tokens_per_expert_cpu is None
    return result


class Captured:
    """A whole step, backward included, in a CUDA graph."""

    def __init__(self, env, case, dispatcher):
        Trip(env, case, dispatcher).run().result()
        self.env, self.trip, self.graph = env, Trip(env, case, dispatcher), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.trip.run()

    def replay(self, case):
        for name, tensor in World(case, self.env.num_ranks).inputs(self.env.rank).items():
            self.trip.inputs[name].detach().copy_(tensor)
        self.graph.replay()
        return {name: tensor.cpu() for name, tensor in self.trip.tensors().items()}


def compare_each(cases, results, **options):
    """Judges `results[rank][i]` against `cases[i]`."""
    __tracebackhide__ = True
    for case, by_rank in zip(cases, zip(*results, strict=True), strict=True):
        World(case, len(results)).compare(by_rank, **options)


def differing(first, second):
    """The names of the results whose bits differ."""
    assert first.keys() == second.keys()

    def bits(tensor):
        return (
            tensor.detach()
            .cpu()
            .flatten()
            .clone(memory_format=torch.contiguous_format)
            .view(torch.uint8)
        )

    return [name for name in first if not torch.equal(bits(first[name]), bits(second[name]))]


class Raised(NamedTuple):
    kind: type
    message: str
    ranks: list | None


def caught(*steps):
    """Takes the steps in order. Returns the EPError that stopped them, or None."""
    try:
        for step in steps:
            step()
    except ep.EPError as error:
        return Raised(type(error), str(error), getattr(error, "ranks", None))
    return None


@contextlib.contextmanager
def deterministic_mode():
    """Besides picking algorithms, this mode fills every torch.empty with NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _poison_free_memory():
    """Sets every bit, which makes NaN in each float type, in the CUDA allocator's free blocks."""
    torch.cuda.synchronize()
    free = [
        (block["size"], segment["stream"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]
    held = []
    for size, address in sorted(free, reverse=True):
        stream = torch.cuda.ExternalStream(address) if address else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            held.append(torch.full((size,), 255, dtype=torch.uint8, device="cuda"))
    torch.cuda.synchronize()


def own_windows(dispatcher):
    """This rank's window as bytes, and then forwarding's areas."""
    transport = dispatcher._connection.transport
    channel = getattr(transport, "_node", transport)._channel
    for blocks in channel.window, *getattr(channel, "areas", ()):
        start = blocks.address + channel._peers.place * blocks.block_bytes
        layout = {"data": (start, False), "shape": (blocks.block_bytes,), "typestr": "|u1"}
        own_block = types.SimpleNamespace(__cuda_array_interface__=layout | {"version": 2})
        tensor = torch.as_tensor(own_block, device="cuda")
        assert tensor.data_ptr() == start  # not a copy
        yield tensor


@contextlib.contextmanager
def poison(env, dispatcher):
    """Inside, whatever a transfer allocates or finds in its window starts as NaN."""
    if env.device.type == "cpu":
        with deterministic_mode():
            yield
        return
    _poison_free_memory()
    if env.uses_kernels:
        env.barrier()  # no rank is still reading this window
        for window in own_windows(dispatcher):
            window.fill_(255)
        torch.cuda.synchronize()
        env.barrier()  # and none writes to it too soon
    yield


@contextlib.contextmanager
def recorded_log():
    """A list that gets the messages logged by ep_layers, once the block has ended."""
    logger, handler = logging.getLogger("ep_layers"), logging.handlers.BufferingHandler(1000)
    level, messages = logger.level, []
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        messages += [record.getMessage() for record in handler.buffer]


def stall(milliseconds):
    """Keeps the current CUDA stream busy for at least about this long, on one SM."""
    torch.cuda._sleep(int(milliseconds * 2e6))


def delay(env, milliseconds):
    """Makes this rank late: its host, and after that its device."""
    time.sleep(milliseconds / 1000)
    if env.device.type == "cuda":
        stall(milliseconds)
