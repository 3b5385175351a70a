"""Ranks on different layers, or on layers built differently, never exchange rows."""

import contextlib
import copy
import gc
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import ep_layers as ep
from ep_layers.kernels.experts.segments import Segments
from ep_layers.modules.experts import grouped_gemm
from tests.backends import ONE_NODE, TWO_NODES, on_ranks, on_rows, row
from tests.trip import caught

H, E, T = 16, 8, 6
MODES = {
    "dynamic": {},
    "static": {"max_tokens_per_rank": T, "max_recv_rows": 8 * T},
    "low_latency": {"mode": "low_latency", "max_tokens_per_rank": T},
}


def transport(env, mode="dynamic"):
    where = {"transport": env.transport, "ranks_per_node": env.ranks_per_node}
    return (
        {"ep_group": env.group, "timeout": 60 if env.backend == "cpu" else 20} | where | MODES[mode]
    )


def build(env, seed, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": H, "moe_ffn_hidden_size": 32, "num_experts": E, "top_k": 2}
    moving = {} if "dispatcher" in options else transport(env)
    return ep.EPMoELayer(**sizes | {"device": env.device} | moving | options)


def tokens(env):
    return torch.randn(T, H, generator=torch.Generator().manual_seed(env.rank)).to(env.device)


def whole(env, seed):
    """What the layer of that seed gives with all experts in this process."""
    return build(env, seed, dispatcher=ep.Dispatcher(E, transport="collective"))(tokens(env))


def assert_works(env, layer, seed, run=None):
    y = (layer if run is None else run)(tokens(env))
    ep.check(layer)
    torch.testing.assert_close(y, whole(env, seed), rtol=1e-3, atol=1e-4)


def mismatch(env, layer, run=None):
    """The text of the RankMismatch that every rank gets from this call."""
    outputs, run = [], layer if run is None else run
    error = caught(lambda: outputs.append(run(tokens(env))), lambda: ep.check(layer))
    assert env.gather(error) == [error] * env.num_ranks
    assert error is not None and error.kind is ep.RankMismatch, error
    assert all(y.isnan().all() for y in outputs)
    return error.message


def crossed(env, mode):
    odd = env.rank == 1
    for shared in False, True:
        options = transport(env, mode)
        options = {"dispatcher": ep.Dispatcher(E, **options)} if shared else options
        layers = [build(env, seed, **options) for seed in range(4)]
        for pair in (0, 1), (2, 3):  # a shared Dispatcher has connected by the second
            assert "their weights" in mismatch(env, layers[pair[odd]])
            for seed in pair:
                assert_works(env, layers[seed], seed)
        layer = layers[odd]
        assert "rank 1" in mismatch(env, layer)
        assert "rank 1" in mismatch(env, layer, lambda x, layer=layer: layer.start(x)()())
        with ep.use_dispatcher(
            torch.nn.ModuleList(layers), ep.Dispatcher(E, **transport(env, mode))
        ):
            mismatch(env, layer)
            for seed in range(2):
                assert_works(env, layers[seed], seed)
            mismatch(env, layer)
        assert_works(env, layers[0], 0)


@on_rows("mode", row(ONE_NODE, "dynamic"), row(TWO_NODES, "static"), row(ONE_NODE, "low_latency"))
def test_different_layers_in_first_and_later_calls(ranks, mode):
    ranks.run(crossed, ranks.size if ranks.ranks_per_node else 2, mode)


@on_ranks(2, "cpu peer")
@pytest.mark.parametrize("mode", ["dynamic", "low_latency"])
def test_a_first_call_against_a_later_one(env, mode):
    for shared in False, True:
        options = transport(env, mode) | {"ep_group": env.fresh_group()}
        options = {"dispatcher": ep.Dispatcher(E, **options)} if shared else options
        layers = [build(env, seed, **options) for seed in range(2)]
        assert_works(env, layers[0], 0)
        mismatch(env, layers[env.rank])
        for seed in 1, 0:
            assert_works(env, layers[seed], seed)


@on_ranks(2, "cpu peer")
def test_clones_and_layers_from_other_seeds(env):
    original = build(env, 0)
    clones = [copy.deepcopy(original) for _ in range(2)]
    assert "their places" in mismatch(env, clones[env.rank])
    assert "their places" in mismatch(env, [original, clones[0]][env.rank])
    own_seeds = [build(env, 100 + 10 * env.rank + number) for number in range(2)]
    assert "their places" in mismatch(env, own_seeds[env.rank])
    # The places agree, and only the weights tell.
    other_order = [build(env, 20 + seed) for seed in [(0, 1), (1, 0)][env.rank]]
    assert "their weights" in mismatch(env, other_order[0])
    assert_works(env, other_order[env.rank], 20)
    # A model that only one rank has.
    common, private = build(env, 30), build(env, 31) if env.rank else None
    mismatch(env, private or common)


@on_ranks(4, "cpu peer")
def test_copies_further_models_seeds_and_stages_raise_no_alarm(env):
    def model():
        first = build(env, 0)
        return [first, *(copy.deepcopy(first) for _ in range(2))]

    odd = env.rank == 1
    before = model() if odd else None
    first = model()
    between = copy.deepcopy(first) if odd else model()
    second = [model() for _ in range(1 + odd)][-1]
    for layer in (*first, *second):
        assert_works(env, layer, 0)

    original = build(env, 1)
    assert_works(env, copy.deepcopy(original) if odd else original, 1)
    # Each rank's first router equals the second of the rank before.
    for layer in [build(env, 40 + env.rank + number) for number in range(3)]:
        assert layer(tokens(env)).isfinite().all()

    # Two pipeline stages of two ranks, where every rank builds the whole model.
    group = env.subgroups([[0, 1], [2, 3]])
    stages = [[build(env, 2 * s + n, ep_group=group) for n in range(2)] for s in range(2)]
    for number, layer in enumerate(stages[env.rank // 2]):
        assert_works(env, layer, env.rank // 2 * 2 + number)
    del before, between


OPTIONS = {
    "activation": "geglu",
    "moe_ffn_hidden_size": 24,
    "linear_bias": True,
    "top_k": 3,
    "score": "sigmoid",
    "renormalize": False,
    "route_scale": 2.5,
    "capacity_factor": 1.0,
    "aux_loss_coeff": 0.1,
    "shared_ffn_hidden_size": 8,
    "num_chunks": 2,
    "recompute_dispatch": True,
    "mode": "low_latency",
}


@on_ranks(2)
def test_different_options_are_named(env):
    for name, value in OPTIONS.items():
        layer = build(env, 0, max_tokens_per_rank=T, **{name: value} if env.rank == 1 else {})
        assert f"rank 1 has {name} {value}" in mismatch(env, layer)
    layer = build(env, 0, fused=False if env.rank else None)  # it changes no result
    assert_works(env, layer, 0)
    for name in "num_chunks", "recompute_dispatch":
        before = getattr(layer, name)
        setattr(layer, name, OPTIONS[name] if env.rank == 1 else before)
        assert f"{name} {OPTIONS[name]}" in mismatch(env, layer)
        setattr(layer, name, OPTIONS[name])
        assert_works(env, layer, 0)


@on_ranks(2, "cpu peer")
def test_compiled_layers_share_a_graph_and_are_told_apart(env):
    torch.compiler.reset()
    shared, counter = ep.Dispatcher(E, **transport(env)), CompileCounterWithBackend("aot_eager")
    layers = [build(env, seed, dispatcher=shared) for seed in range(2)]
    runs = [torch.compile(layer, fullgraph=True, backend=counter) for layer in layers]
    for _ in "first call", "later call":
        mismatch(env, layers[env.rank], runs[env.rank])
        for seed in range(2):
            assert_works(env, layers[seed], seed, runs[seed])
    assert counter.frame_count == 1


@on_ranks(2, "peer")
def test_captured_layers_are_told_apart(env):
    shared = ep.Dispatcher(E, **transport(env, "low_latency"))
    layers = [build(env, seed, dispatcher=shared, dtype=torch.bfloat16) for seed in range(2)]
    x, graphs, outputs = tokens(env).bfloat16(), [torch.cuda.CUDAGraph() for _ in layers], []
    with torch.no_grad():
        eager = [layer(x) for layer in layers]
        shared.check()
        gc.collect()  # what earlier tests left behind must not be freed during the capture
        for layer, graph in zip(layers, graphs, strict=True):
            with torch.cuda.graph(graph):
                outputs.append(layer(x))
    graphs[env.rank].replay()
    error = caught(shared.check)
    assert error is not None and error.kind is ep.RankMismatch
    assert outputs[env.rank].isnan().all()
    for graph in graphs:
        graph.replay()
    shared.check()
    torch.testing.assert_close(outputs, eager)


def test_a_misspelt_option_is_named():
    for options in {}, {"dispatcher": ep.Dispatcher(E)}:
        with pytest.raises(ep.InvalidInput, match="of EPMoELayer; did you mean num_chunks"):
            ep.EPMoELayer(H, 32, E, 2, num_chunk=2, **options)


def _raise(error):
    def hook(*_):
        raise error

    return hook


@on_ranks(2)
@pytest.mark.parametrize(("mode", "num_chunks"), [("dynamic", 1), ("dynamic", 2), ("static", 3)])
def test_an_exception_in_one_ranks_layer_is_every_ranks_error(env, mode, num_chunks):
    layer = build(env, 0, num_chunks=num_chunks, **MODES[mode])
    full = torch.OutOfMemoryError("a test has taken it")
    for culprits in [1], [0, 1]:
        for where, hook, kind, words in [
            ("router", _raise(full), ep.CapacityExceeded, "ran out of memory"),  # in a first call
            ("experts", _raise(KeyError("own")), ep.InvalidInput, "KeyError('own')"),
            ("on_dispatch", lambda x: x[0], ep.InvalidInput, "on_dispatch returned shape [16]"),
            ("on_dispatch", lambda x: 1.0, ep.InvalidInput, "on_dispatch returned a float"),
            ("on_dispatch", _raise(KeyError("own")), ep.InvalidInput, "KeyError('own')"),
        ]:
            guilty, part = env.rank in culprits, getattr(layer, where, None)
            handle = part.register_forward_hook(hook) if guilty and part else None
            with pytest.raises(KeyError if guilty and "Key" in words else kind) as raised:
                layer(tokens(env), **{where: hook} if guilty and not part else {})
                ep.check(layer)
            assert words in repr(raised.value)
            if handle:
                handle.remove()
            caught(lambda: ep.check(layer))  # where the kernels have kept it for this rank too
            assert_works(env, layer, 0)

    # The call has no transfer left, so the other ranks learn of it in their next.
    with pytest.raises(ep.InvalidInput, match="on rank 1, on_combine returned shape"):
        layer(tokens(env), on_combine=lambda x: x[:, :1] if env.rank == 1 else x)
        layer.dispatcher.dispatch(tokens(env), *layer.router(tokens(env))[:2])
        ep.check(layer)
    caught(lambda: ep.check(layer))
    assert_works(env, layer, 0)


@contextlib.contextmanager
def products_fail(env, name):
    """On rank 1, in the plain and the fused experts."""
    fail = _raise(torch.OutOfMemoryError("a test has taken it"))
    kinds = [grouped_gemm.LoopedGemm, grouped_gemm.GroupedGemm, grouped_gemm.MaskedGemm]
    with contextlib.ExitStack() as stack:
        for kind in kinds if env.rank == 1 else []:
            stack.enter_context(mock.patch.object(kind, name, fail))
        if env.rank == 1:
            fused = "up" if name == "rows" else "new_weight_grad"
            stack.enter_context(mock.patch.object(Segments, fused, fail))
        yield


@on_ranks(2)
@pytest.mark.parametrize(
    ("mode", "options"),
    [("dynamic", {}), ("static", {"num_chunks": 2, "recompute_dispatch": True})],
    ids=["dynamic", "static"],
)
def test_one_ranks_experts_run_out_of_memory_in_either_pass(env, mode, options):
    layers = [build(env, seed, dtype=torch.bfloat16, **MODES[mode], **options) for seed in (0, 1)]
    model, x = torch.nn.Sequential(*layers), tokens(env).bfloat16().requires_grad_()

    def step():
        model.zero_grad()
        model(x).sum().backward()
        layers[0].dispatcher.check()
        return [weight.grad.clone() for weight in model.parameters()]

    want = step()
    for product in "rows", "wgrad":  # of the forward pass, and of the backward pass
        with products_fail(env, product):
            error = caught(step)
        assert env.gather(error) == [error] * env.num_ranks
        assert error.kind is ep.CapacityExceeded and "rank 1 ran out of memory" in error.message
        torch.testing.assert_close(step(), want, rtol=0, atol=0)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_callbacks_result_is_not_broadcast(compiles):
    torch.compiler.reset()
    layer = ep.EPMoELayer(H, 32, E, 2)
    run = torch.compile(layer, backend="eager") if compiles else layer
    with pytest.raises(ep.InvalidInput, match=r"on_combine returned shape \[3, 6, 16\]"):
        run(torch.ones(T, H), on_combine=lambda x: x.expand(3, T, H))


def test_an_attention_mask_is_not_told_to_be_cast():
    with pytest.raises(ep.InvalidInput, match=r"True is padding; .* attention_mask == 0"):
        ep.EPMoELayer(H, 32, E, 2)(torch.ones(T, H), padding_mask=torch.ones(T, dtype=torch.int64))
