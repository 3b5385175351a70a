"""Imports under DeepEP's name, and what the Buffer refuses."""

import importlib.util
import sys
import types
from unittest import mock

import pytest

import ep_layers as ep
from ep_layers.integrations import deep_ep as ours
from ep_layers.integrations.deep_ep.__main__ import main
from tests.backends import on_ranks
from tests.tools.commands import python


def test_install_gives_the_names_that_programs_import():
    with mock.patch.dict(sys.modules):
        sys.modules.pop("deep_ep", None)
        ours.install()
        ours.install()
        import deep_ep
        from deep_ep.buffer import Buffer
        from deep_ep.buffers.elastic import ElasticBuffer, EPHandle
        from deep_ep.utils import EventHandle, EventOverlap

        assert deep_ep.Buffer is Buffer is ours.Buffer
        assert (EventHandle, EventOverlap) == (ours.EventHandle, ours.EventOverlap)
        assert deep_ep.ElasticBuffer is ElasticBuffer is ours.ElasticBuffer
        assert (deep_ep.EPBuffer, EPHandle) == (ours.EPBuffer, ours.EPHandle)
        assert importlib.util.find_spec("deep_ep") is not None  # which is how vLLM looks for it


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
        (buffer.low_latency_dispatch, [None] * 4, "use_nvfp4", True),
        (buffer.low_latency_combine, [None] * 4, "overlap", True),
        (buffer.dispatch, [None], "config", 20),
        (ours.ElasticBuffer, [env.group], "num_cpu_bytes", 2**21),
        (ours.EPBuffer, [env.group], "lb_allocation_plan_or_num_bytes", 2**21),
        (ours.EPBuffer(env.group).combine, [None] * 2, "defer_epilogue", True),
    ):
        with pytest.raises(ep.InvalidInput, match=f"^{name}"):
            call(*arguments, **{name: value})
    masks = [f"low_latency_{verb}_mask_buffer" for verb in ("update", "query", "clean")]
    for name in ("get_local_buffer_tensor", *masks):
        with pytest.raises(ep.InvalidInput, match=f"^{name} is not supported"):
            getattr(buffer, name)()
    for name in "engram_fetch", "pp_send", "all_gather", "agrs_new_session", "lb_reduce_grads":
        with pytest.raises(ep.InvalidInput, match=f"^{name} is not supported"):
            getattr(ours.EPBuffer(env.group), name)(None)
    with pytest.raises(ep.InvalidInput, match=r"^get_pp_buffer_size_hint is not supported"):
        ours.ElasticBuffer.get_pp_buffer_size_hint(1, 1)
    assert not hasattr(ours.ElasticBuffer(env.group), "runtime")


def test_link_serves_new_processes_and_never_hides_deep_ep(tmp_path, monkeypatch):
    site, later = tmp_path / "site", tmp_path / "later"
    site.mkdir()
    (later / "deep_ep").mkdir(parents=True)  # a checkout's folder, as yet without code
    for folder in later, site:
        monkeypatch.syspath_prepend(folder)
    for _ in range(2):
        main(["link", "--target", str(site)])
    program = f"import sys; sys.path[:0] = {[str(site), str(later)]}; import deep_ep; "
    python("-c", program + "assert deep_ep.EPBuffer.__module__.startswith('ep_layers.')")

    (later / "deep_ep/__init__.py").write_text("THEIRS = True")
    importlib.invalidate_caches()
    with mock.patch.dict(sys.modules):
        sys.modules.pop("deep_ep", None)
        assert importlib.import_module("deep_ep").THEIRS
    main(["unlink", "--target", str(site)])
    with pytest.raises(SystemExit, match=r"DeepEP is installed, at .*later"):
        main(["link", "--target", str(site)])
    assert not (site / "deep_ep.py").exists()
    (site / "deep_ep.py").write_text("THEIRS = True")
    for action, message in ("link", "DeepEP is installed"), ("unlink", "was not written by"):
        importlib.invalidate_caches()
        with pytest.raises(SystemExit, match=message):
            main([action, "--target", str(site)])
    assert (site / "deep_ep.py").read_text() == "THEIRS = True"
