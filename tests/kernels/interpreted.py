"""The portable kernels in Triton's interpreter, which has float16 products but none of bfloat16."""

import os
import tempfile
from unittest import mock

import numpy as np
import torch
import triton
from triton.runtime import interpreter

import ep_layers as ep
from ep_layers.kernels.experts import portable
from ep_layers.modules.experts import weight_grads
from ep_layers.transport.group import routing_recorder
from tests.modules.experts.foreign import Foreign, check_failed_dispatch, check_unrounded_sums
from tests.modules.experts.gathering import check_gather
from tests.modules.experts.problems import (
    ACTIVATIONS,
    Problem,
    assert_same_bits,
    check_chunks,
    check_frozen,
    check_redispatch,
    launches,
)
from tests.modules.lending.plans import check_small_cases

ON_CPU = {"dtype": torch.float16, "device": "cpu"}
SMALL = portable.Tiles(rows=16, columns=32, depth=32, stages=1, warps=4)


def mend_interpreter():
    """Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses."""
    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


def mend_masks():
    """The interpreter spreads a scalar comparison in its operands' dtype, which 3.9 refuses."""
    load = interpreter.InterpreterBuilder.create_masked_load

    def mended(self, pointers, mask, *others, **options):
        mask = interpreter.TensorHandle(np.asarray(mask.data, bool), triton.language.int1)
        return load(self, pointers, mask, *others, **options)

    interpreter.InterpreterBuilder.create_masked_load = mended


def check_recording():
    """What is dispatched is the tokens' numbers, but a record has their size."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/routing.npz"
        with (
            mock.patch.dict(os.environ, EP_LAYERS_RECORD_ROUTING=path),
            mock.patch.object(routing_recorder, "NUM_CALLS", 1),
            launches() as seen,
        ):
            layer = ep.EPMoELayer(24, 8, 2, 2, **ON_CPU)
            layer(torch.randn(3, 24, **ON_CPU))
        assert seen[0][1].row_index is not None
        assert np.load(path)["hidden"] == 24


def check_foreign():
    small = [17, 0, 5, 0, 3], 40, 24
    Foreign(*small, parts=True, ranks=(3, 24), bias=True, spare=2, **ON_CPU).check("portable")
    Foreign(*small, buffers=torch.float16, shift=1, slots=2, **ON_CPU).check("portable")
    with mock.patch.object(weight_grads, "_LONG_SEGMENT", 4):
        Foreign(*small, buffers=torch.float32, slots=3, **ON_CPU).check("portable")
    Foreign(*small, buffers=torch.float32, ranks=(8, 8), gathers=True, **ON_CPU).check("portable")
    check_failed_dispatch(**ON_CPU)
    check_unrounded_sums(fused=True, **ON_CPU)


def main():
    mend_interpreter()
    mend_masks()
    with mock.patch.multiple(portable, LARGE=SMALL, FEW_ROWS=SMALL):
        for index, activation in enumerate(ACTIVATIONS):
            problem = Problem([0, 37, 0, 1, 16], 40, 24, activation, index >= 2, 5, **ON_CPU)
            problem.check_fused("portable")
        problem = Problem([17, 0, 3], 24, 40, **ON_CPU)
        assert check_redispatch(problem, fused=True)[0] == (20, 80)
        results = problem.check_fused("portable")
        with torch.no_grad():
            out = problem.experts(problem.dispatched(problem.rows, problem.weights))
        assert torch.equal(out, results["out"])
        problem.experts.num_sms = 1
        assert_same_bits(problem.run(fused=True), results)
        check_frozen(problem)
        with mock.patch.object(weight_grads, "_LONG_SEGMENT", 10):
            Problem([3, 40, 2], 16, 8, **ON_CPU).check_fused("portable")
            check_chunks(Problem([3, 40, 2], 16, 8, **ON_CPU), fused=True)
            check_gather((24, 8, 2, 2), 21, **ON_CPU)
        check_chunks(Problem([5, 0, 0, 3, 0], 24, 8, spare=2, **ON_CPU), fused=True)
        with torch.autograd.set_detect_anomaly(True):
            nothing = Problem([0, 0], 16, 8, spare=4, **ON_CPU)
            nothing.errors(nothing.run(fused=True))
        static = {"max_tokens_per_rank": 21, "max_recv_rows": 50, "linear_bias": True}
        for options, num_tokens in (static, 21), ({"num_chunks": 2}, 5), ({}, 0):
            check_gather((40, 16, 3, 2), num_tokens, **options, **ON_CPU)
        check_foreign()
    check_recording()
    check_small_cases("cpu")
    Problem([130, 3], 72, 136, **ON_CPU).check_fused("portable")
    Problem([2, *[0] * 128, 9], 8, 8, **ON_CPU).check_fused("portable")


if __name__ == "__main__":
    main()
