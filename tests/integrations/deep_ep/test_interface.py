"""Imports under DeepEP's name, and what the Buffer refuses."""

import sys
import types
from unittest import mock

import pytest

import ep_layers as ep
from ep_layers.integrations import deep_ep as ours
from tests.backends import on_ranks


def test_install_gives_the_names_that_programs_import():
    with mock.patch.dict(sys.modules):
        sys.modules.pop("deep_ep", None)
        ours.install()
        ours.install()
        import deep_ep
        from deep_ep.buffer import Buffer
        from deep_ep.utils import EventHandle, EventOverlap

        assert deep_ep.Buffer is Buffer is ours.Buffer
        assert (EventHandle, EventOverlap) == (ours.EventHandle, ours.EventOverlap)
        with pytest.raises(ImportError):  # which is how Megatron looks for DeepEP V2
            from deep_ep import ElasticBuffer  # noqa: F401


def test_install_does_not_replace_a_deep_ep_that_is_in_use():
    theirs = types.ModuleType("deep_ep")
    with mock.patch.dict(sys.modules, deep_ep=theirs):
        with pytest.raises(ep.EPError, match="already been imported"):
            ours.install()
        assert sys.modules["deep_ep"] is theirs


def test_set_num_sms_sets_the_default_configs(monkeypatch):
    monkeypatch.setattr(ours.Buffer, "num_sms", ours.Buffer.num_sms)
    ours.Buffer.set_num_sms(6)
    assert ours.Buffer.get_dispatch_config(3) == ours.Buffer.get_combine_config(3) == ours.Config(6)
    with pytest.raises(ep.InvalidInput, match="new_num_sms is 0"):
        ours.Buffer.set_num_sms(0)


@on_ranks(1, "cpu")
def test_what_is_not_supported_is_named(env):
    buffer = ours.Buffer(env.group)
    assert ours.buffer.window_bytes_of(buffer) == 0
    for call, arguments, name, value in (
        (ours.Buffer, [None], "comm", object()),
        (ours.Buffer, [env.group], "enable_shrink", True),
        (ours.Buffer, [env.group, 0, 0, True], "allow_nvlink_for_low_latency_mode", False),
        (buffer.low_latency_dispatch, [None] * 4, "dispatch_wait_recv_cost_stats", object()),
        (buffer.low_latency_dispatch, [None] * 4, "use_ue8m0", True),
        (buffer.low_latency_combine, [None] * 4, "combine_wait_recv_cost_stats", object()),
        (buffer.low_latency_combine, [None] * 4, "use_logfmt", True),
        (buffer.dispatch, [None], "config", 20),
    ):
        with pytest.raises(ep.InvalidInput, match=f"^{name}"):
            call(*arguments, **{name: value})
    masks = [f"low_latency_{verb}_mask_buffer" for verb in ("update", "query", "clean")]
    for name in ("get_local_buffer_tensor", *masks):
        with pytest.raises(ep.InvalidInput, match=f"^{name} is not supported"):
            getattr(buffer, name)()
