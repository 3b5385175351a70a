from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ep_layers as ep
from ep_layers.modules.experts.matrices import Parts
from tests.backends import skip_unless_gpu_has
from tests.modules.experts.foreign import Foreign, check_failed_dispatch, check_unrounded_sums
from tests.modules.experts.gathering import check_gather
from tests.modules.experts.problems import (
    Problem,
    assert_same_bits,
    check_chunks,
    check_frozen,
    check_redispatch,
)

pytestmark = pytest.mark.gpu

# Rows, local experts, H, I.
SHAPES = {
    "deepseek": (4096 * 8, 32, 7168, 2048),
    "mixtral": (8192 * 2, 8, 4096, 14336),
    "qwen": (8192 * 8, 16, 2048, 768),
    "fine": (24576 * 8, 128, 1536, 256),
}
RAGGED = [0, 1, 127, 0, 128, 129, 2500, 63, 0]


@pytest.fixture(autouse=True)
def fused_by_default():
    skip_unless_gpu_has("fused experts")
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=["hopper", "portable"])
def kernels(request, monkeypatch):
    """Hopper runs both sets of kernels."""
    if request.param == "portable":
        monkeypatch.setenv("EP_LAYERS_DISABLE_TMA", "1")
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this GPU is not a Hopper")
    return request.param


@pytest.mark.parametrize("shape", SHAPES)
def test_error_bound_on_model_shapes(kernels, shape):
    num_rows, num_experts, hidden, width = SHAPES[shape]
    routes = torch.randint(num_experts, [num_rows], generator=torch.Generator().manual_seed(0))
    Problem(routes.bincount().tolist(), hidden, width).check_fused(kernels)


@pytest.mark.parametrize(
    ("counts", "hidden", "width", "options"),
    [
        (RAGGED, 136, 72, {}),
        (RAGGED, 8, 8, {}),
        (RAGGED, 2880, 360, {"spare": 300}),
        (RAGGED, 520, 264, {"activation": "geglu", "dtype": torch.float16}),
        (RAGGED, 520, 264, {"activation": "clamped_swiglu", "bias": True, "spare": 5}),
        (RAGGED, 520, 264, {"activation": "squared_relu"}),
        ([100, 20000, 0, 100], 264, 136, {}),
        ([70, 0, 200] * 50, 72, 40, {}),
        ([1, 0, 0, 3, 70, 0], 1032, 520, {"spare": 100}),
        ([1, 0, 0, 3, 30, 0], 1032, 520, {"bias": True}),
        ([193, 64, 65, 256, 257], 328, 648, {"activation": "squared_relu", "bias": True}),
    ],
)
def test_error_bound_on_odd_sizes(kernels, counts, hidden, width, options):
    Problem(counts, hidden, width, **options).check_fused(kernels)


def test_bits_depend_on_neither_the_run_nor_the_number_of_sms(kernels):
    problem = Problem(RAGGED, 1032, 520, spare=9)
    expected = problem.run(fused=True)
    for problem.experts.num_sms in None, 1, 2, 7, 10_000:
        assert_same_bits(problem.run(fused=True), expected)


def test_bits_do_not_change_when_other_kernels_take_sms_away(kernels):
    """Short sums over many tiles, so that the rings of tiles and operands turn quickly."""
    problem, other = Problem([700, 0, 130, 1] * 64, 72, 264, spare=1), torch.cuda.Stream()
    expected, matrix = problem.run(fused=True), problem.rows[:2048, :1] * problem.rows[:2048, 0]
    other.wait_stream(torch.cuda.current_stream())
    for size in range(64, 2048, 64):
        with torch.cuda.stream(other):
            for _ in range(20):
                matrix[:size] @ matrix
        assert_same_bits(problem.run(fused=True), expected)
    torch.cuda.synchronize()


def test_chunks_add_to_one_gradient(kernels):
    check_chunks(Problem([*RAGGED, 5, 0], 520, 264, spare=5), fused=True)
    check_chunks(Problem([100, 20000, 0, 0, 100], 264, 136), fused=True)


def test_frozen_experts_get_no_weight_gradient_and_keep_no_rows(kernels):
    check_frozen(Problem(RAGGED, 136, 72))


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((520, 264, 6, 3), {}),
        ((136, 72, 300, 8), {"activation": "squared_relu", "dtype": torch.float16}),
        ((264, 136, 4, 2), {"activation": "clamped_swiglu", "linear_bias": True}),
        ((264, 136, 4, 2), {"num_chunks": 3, "recompute_dispatch": True}),
        ((264, 136, 4, 2), {"max_tokens_per_rank": 1000, "max_recv_rows": 2500}),
        ((264, 136, 4, 2), {"transport": "collective"}),
    ],
)
def test_one_rank_gathers_its_rows(kernels, sizes, options):
    for num_tokens in 901, 1, 0:
        check_gather(sizes, num_tokens, **{"dtype": torch.bfloat16, "device": "cuda"} | options)


def test_one_rank_gathers_a_segment_that_is_too_long_for_one_block(kernels):
    check_gather((72, 40, 2, 2), 9000, dtype=torch.bfloat16, device="cuda")


def test_one_ranks_stages_may_run_on_different_streams():
    layer = ep.EPMoELayer(72, 40, 4, 2, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(64, 72, dtype=torch.bfloat16, device="cuda")
    expected, stage = layer(-x), lambda: layer.start(-x)
    layer.start(x)()()  # so that the memory that will be reused holds other values
    torch.cuda.synchronize()
    for cycles in 10**8, 5 * 10**7, 0:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(cycles)
            stage = stage()
            have = stage.clone() if torch.is_tensor(stage) else None
    torch.cuda.synchronize()
    assert torch.equal(have, expected)


def test_a_failed_call_on_one_rank_gives_nan_and_its_error():
    options = {"max_tokens_per_rank": 64, "max_recv_rows": 100, "dtype": torch.bfloat16}
    layer = ep.EPMoELayer(72, 40, 4, 2, device="cuda", **options)
    for num_tokens in 64, 65:  # too many rows, and too many tokens
        y = layer(torch.randn(num_tokens, 72, dtype=torch.bfloat16, device="cuda"))
        y.sum().backward()
        assert y.isnan().all()
        with pytest.raises(ep.CapacityExceeded):
            layer.dispatcher.check()


@pytest.mark.parametrize("num_chunks", [1, 3])
def test_a_bad_id_on_one_rank_is_raised_by_its_call(num_chunks):
    layer = ep.EPMoELayer(72, 40, 4, 2, num_chunks=num_chunks, dtype=torch.bfloat16, device="cuda")
    x = torch.randn(64, 72, dtype=torch.bfloat16, device="cuda")
    expected, (ids, weights, _) = layer(x), layer.router(x)
    with pytest.raises(ep.InvalidInput, match="to expert 4, but there are 4"):
        layer(x, ids.index_fill(0, ids.new_tensor([30]), 4), weights)
    assert torch.equal(layer(x), expected)
    layer.dispatcher.check()


def test_parameters_that_do_not_fit_the_rows_are_refused():
    problem = Problem([5, 9], 64, 16)
    out = problem.experts(problem.dispatched(problem.rows, problem.weights))
    problem.experts.down_proj.data = problem.experts.down_proj.data[:, :32]
    with pytest.raises(ep.InvalidInput, match="changed dtype, device or shape"):
        out.backward(problem.grad)
    with pytest.raises(ep.InvalidInput, match=r"is \[2, 32, 16\] .* need \[2, 64, 16\]"):
        problem.run(fused=True)


@pytest.mark.parametrize(("dtype", "spare"), [(torch.bfloat16, 0), (torch.float16, 3)])
def test_chunks_add_to_one_gradient_on_the_plain_path(dtype, spare):
    check_chunks(Problem([50, 0, 0, 30, 0], 136, 72, spare=spare, dtype=dtype), fused=False)


def test_backward_may_be_a_threads_first_cuda_call(kernels):
    problem = Problem(RAGGED, 136, 72)
    expected = problem.run(fused=True)["rows"]
    rows = problem.rows.requires_grad_()
    out = problem.experts(problem.dispatched(rows, problem.weights))

    def backward():
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(out, rows, problem.grad)[0]

    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(backward).result(), expected)


def test_only_the_pre_activations_are_kept_with_redispatch():
    problem = Problem(RAGGED, 136, 72)
    kept = check_redispatch(problem, fused=True)
    assert [shape for shape in kept if len(shape) == 2] == [(sum(RAGGED), 2 * 72)]


def test_decoding_reads_only_the_experts_that_were_hit(kernels):
    problem = Problem([1, 0, 0, 3, 17, 0], 1032, 520, spare=40)
    expected = problem.run(fused=True)["out"]
    with torch.no_grad():
        for parameter in problem.experts.parameters():
            parameter[[1, 2, 5]] = torch.nan
        out = problem.experts(problem.dispatched(problem.rows, problem.weights))
    torch.testing.assert_close(out[:21], expected)


@pytest.mark.parametrize(
    ("hidden", "dtype", "fused"),
    [(136, torch.bfloat16, True), (136, torch.float32, None), (100, torch.bfloat16, None)],
)
def test_a_graph_follows_new_counts(kernels, hidden, dtype, fused):
    problem = Problem([300, 0, 500, 224], hidden, 72, spare=1, dtype=dtype)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        problem.run(fused)
    with torch.cuda.graph(graph, stream=stream):
        captured = problem.run(fused)
    for ends in [0, 1000, 1001, 1024], [1024] * 4:
        problem.offsets.copy_(torch.tensor(ends))
        graph.replay()
        assert_same_bits(captured, problem.run(fused))


def test_rows_past_two_to_the_32_bytes(kernels):
    long = Problem([262_144, 129], 8192, 8, spare=1)
    results = long.run(fused=True)
    short = Problem([0, 129], 8192, 8, spare=1)
    short.experts = long.experts
    short.rows, short.grad, short.weights = long.rows[-130:], long.grad[-130:], long.weights[-130:]
    for name, expected in short.run(fused=True).items():
        tail = -1 if "proj" in name else slice(-129, None)
        torch.testing.assert_close(results[name][tail], expected[tail], atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("hidden", "dtype", "reason"),
    [(100, torch.bfloat16, "hidden size is 100"), (64, torch.float32, "torch.float32")],
)
def test_unfit_rows_are_refused_or_take_the_plain_path(hidden, dtype, reason):
    problem = Problem([5, 9], hidden, 16, dtype=dtype)
    with pytest.raises(ep.InvalidInput, match=reason):
        problem.run(fused=True)
    assert_same_bits(problem.run(fused=None), problem.run(fused=False))


FOREIGN = {
    "parts": {"parts": True, "bias": True, "spare": 5},
    "float32": {"buffers": torch.float32},
    "float32_gathered": {"buffers": torch.float32, "gathers": True, "dtype": torch.float16},
    "bfloat16": {"buffers": torch.bfloat16, "activation": "squared_relu"},
    "bfloat16_gathered": {"buffers": torch.bfloat16, "gathers": True},
    "unaligned": {"buffers": torch.float32, "shift": 1},
    "adapters": {"ranks": (16, 4), "frozen": ("up", "down"), "spare": 5},
    "adapters_gathered": {"ranks": (72, 328), "bias": True, "gathers": True},
    "loan": {"slots": 4, "bias": True},
    "everything": {"slots": 4, "ranks": (8, 8), "buffers": torch.float32, "spare": 5},
}


@pytest.mark.parametrize("case", FOREIGN)
def test_foreign_tensors_match_the_reference(kernels, case):
    """Clusters of two blocks, and then of one."""
    for counts in RAGGED, [70, 0, 3, 129, 64, 0, 31]:
        Foreign(counts, 520, 264, **FOREIGN[case]).check(kernels)


@pytest.mark.parametrize("case", ["parts", "float32", "adapters", "loan", "everything"])
def test_foreign_tensors_on_the_plain_path(case):
    Foreign([70, 0, 3, 129, 64, 0, 31], 136, 72, **FOREIGN[case]).check(fused=False)


def test_foreign_buffers_get_unrounded_sums(kernels):
    for gathers in False, True:
        check_unrounded_sums(True, gathers=gathers)
    check_unrounded_sums(False)


def test_foreign_slots_get_zeros_after_a_failed_dispatch(kernels):
    check_failed_dispatch()


def test_foreign_buffers_take_a_segment_that_is_too_long_for_one_block(kernels):
    Foreign([100, 9000, 0, 7, 9000], 72, 40, buffers=torch.float32, slots=2).check(kernels)


def test_foreign_tensors_may_be_more_than_two_to_the_34_bytes_apart(kernels):
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("the GPU has too little free memory")
    problem = Foreign([70, 3, 129, 64], 136, 72, buffers=torch.float32)
    far = torch.empty(2**34 + 2**20, dtype=torch.uint8, device="cuda")
    up = problem.fields["up"]
    for tensors, start in (up.tensors, 0), (up.grads.values, 2**18):
        for i, place in (1, 2**34 + 2**19 + start), (2, start):
            old = tensors[i]
            old.data = (
                far[place : place + old.nbytes].view(old.dtype).view(old.shape).copy_(old.data)
            )
    problem.check(kernels)


@pytest.mark.parametrize("warms_up", [False, True])
def test_foreign_tensors_in_a_graph(kernels, warms_up):
    """Their tables are made before the capture, or in it."""
    options = {"buffers": torch.float32, "spare": 1}
    expected = Foreign([300, 0, 500, 224], 136, 72, **options).run(fused=True)
    problem, graph = Foreign([300, 0, 500, 224], 136, 72, **options), torch.cuda.CUDAGraph()
    for name, (tensors, grads) in problem.fields.items():
        # A spacing that no other test has, so that no table is known.
        memory = tensors[0].new_empty(len(tensors), tensors[0].numel() + 40 + 8 * warms_up)
        moved = [row[: t.numel()].view(t.shape) for row, t in zip(memory, tensors, strict=True)]
        moved = [new.copy_(old.detach()).detach() for new, old in zip(moved, tensors, strict=True)]
        problem.fields[name] = Parts([part.requires_grad_() for part in moved], grads)
    if warms_up:
        with torch.no_grad():
            problem.forward(True, problem.rows, problem.weights)
    with torch.cuda.graph(graph):
        captured = problem.step(fused=True)
    graph.replay()
    assert_same_bits(problem.results(captured), expected)
