"""The layer across nodes: FP8 rows and chunks, and the network hop beside the experts."""

from tests.backends import AT_2X2, on, on_ranks
from tests.modules.cases import Case, Trial
from tests.modules.traces import kernels_of
from tests.reference import quantize
from tests.trip import stall

POW2 = "fp8_block128_pow2"
UNEVEN = (16, 0, 2, 9)


class ExactInFp8(Trial):
    """Its tokens lose nothing in the cast, so the dense layer is still the reference."""

    def inputs(self, rank, step=0):
        inputs = super().inputs(rank, step)
        return inputs | {"x": quantize(inputs["x"], POW2)[2]}


@on_ranks(4, AT_2X2)
def test_chunks_of_fp8_rows_match_the_dense_layer(env):
    sent = {}
    for quantization, static in (None, False), (POW2, False), (POW2, True):
        options = {"ranks_per_node": 2, "quantization": quantization, "recompute_dispatch": static}
        case = Case(tokens=UNEVEN, hidden=256, static=static)  # a GPU pads FP8 rows to 128 bytes
        trial = ExactInFp8(env, case, num_chunks=2, **options)
        trial.run()
        own = trial.layer.dispatcher.stats()["dispatch"]["network_bytes"]
        sent[quantization, static] = sum(env.gather(own))
    assert sent[POW2, False] < sent[None, False]


def _traces_with_slow_experts(env):
    """The experts outlast the host's next launches, so only the streams decide what overlaps."""
    options = {"ranks_per_node": 2, "quantization": POW2, "num_chunks": 3}
    trial = Trial(env, Case(static=True), **options)
    inputs, outputs = trial.device_inputs(), []

    def slow_down(module, arguments, rows):
        stall(300)
        rows.register_hook(lambda _: stall(300))

    def forward():
        outputs.append(trial.forward(inputs))

    def backward():
        outputs.pop().backward(inputs["grad"])

    trial.layer.experts.register_forward_hook(slow_down)
    forward()  # a kernel's first use waits for all that run
    backward()
    traces = kernels_of(forward), kernels_of(backward)
    trial.layer.dispatcher.check()
    return traces


@on("nccl-2x2")
def test_the_network_hop_runs_beside_the_experts_in_both_passes(ranks):
    with ranks.within(180).throwaway(4) as own:  # a profiler leaves its hooks on later launches
        by_rank = own.run(_traces_with_slow_experts, 4)
    for kernels in (trace for traces in by_rank for trace in traces):
        hops, experts = ([k for k in kernels if name in k[0]] for name in ("nccl", "spin_kernel"))
        assert any(h[1] < e[2] and e[1] < h[2] for h in hops for e in experts), kernels
