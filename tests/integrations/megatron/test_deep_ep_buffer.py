"""Stock Megatron, with its own DeepEP flags on our Buffers, matches its all-to-all dispatcher."""

import contextlib
import dataclasses
import runpy
import sys
from unittest import mock

from ep_layers.integrations import deep_ep
from tests.backends import on
from tests.integrations.megatron import compare
from tests.integrations.megatron.compare import CAPACITY, FLEX, FP32, OVERLAP, Case
from tests.integrations.megatron.world import Layout, models

pytestmark = on("cpu peer")

CASES = [
    Case("ep4", FP32),
    Case("bf16_capacity", {"bf16": True} | CAPACITY),
    Case("uneven_tokens", inputs="uneven"),
    Case("shared_overlap", OVERLAP, since=(0, 21)),
    Case("fused_permute", {"moe_permute_fusion": True}, engine=True),
    Case("whole_model", FP32, steps=2),
]


def forget_deep_ep():
    names = [name for name in sys.modules if name.partition(".")[0] == "deep_ep"]
    return {name: sys.modules.pop(name) for name in names}


@contextlib.contextmanager
def imported_after_install():
    """These ranks have long since imported Megatron, so its DeepEP module is run again."""
    from megatron.core.transformer.moe import fused_a2a, token_dispatcher

    names = "fused_dispatch", "fused_combine", "set_deepep_num_sms"
    names += "deepepv2_dispatch", "deepepv2_combine", "get_elastic_buffer"
    before = forget_deep_ep()
    deep_ep.install()
    try:
        module = runpy.run_path(fused_a2a.__file__)
    finally:
        forget_deep_ep()
        sys.modules.update(before)
    found = {name: module[name] for name in names if name in module}
    with mock.patch.multiple(token_dispatcher, **found):
        yield module["get_buffer"].__globals__


@compare.each(CASES)
def test_flex_on_our_buffer_matches_all_to_all(env, case):
    assert_matches(env, case, "deepep", "_buffer", deep_ep.Buffer)


@compare.each([dataclasses.replace(case, since=(0, 21)) for case in CASES])
def test_flex_on_our_elastic_buffer_matches_all_to_all(env, case):
    assert_matches(env, case, "deepepv2", "_elastic_buffer", deep_ep.ElasticBuffer)


def assert_matches(env, case, backend, variable, kind):
    def run(**flags):
        config = models.make_config(env, Layout(), **case.both, **flags)
        if case.steps == 1:
            layer = models.make_layer(env, config)
            return compare.forward_backward(env, layer, case.inputs), config
        chunks = models.make_model(env, config)
        optimizer = models.make_optimizer(config, chunks)
        return models.train(env, config, chunks, steps=case.steps, optimizer=optimizer), config

    stock, config = run()
    before = compare.launches(env)
    with imported_after_install() as module:
        ours, _ = run(**FLEX | {"moe_flex_dispatcher_backend": backend})
    buffer = module[variable]
    assert isinstance(buffer, kind)
    buffer.check()
    assert env.transport != "peer" or compare.launches(env) > before
    buffer.destroy()
    # Adam's first step magnifies the rounding of gradients that are nearly zero.
    compare.assert_close(ours, stock, 2e-3 if case.steps > 1 else compare.tolerance(config))
