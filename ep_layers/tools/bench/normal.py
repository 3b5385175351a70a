"""Measures a Dispatcher in normal mode."""

from typing import Any

import torch

from ep_layers.autograd import redispatch
from ep_layers.dispatcher import Dispatcher
from ep_layers.tools.bench.timing import Timer
from ep_layers.tools.bench.workload import Workload


def measure_dispatcher(
    work: Workload, timer: Timer, transport: str, timeout: float
) -> dict[str, Any]:
    """Check and time a new Dispatcher, whose window therefore fits this case alone."""
    team = work.team
    with Dispatcher(
        work.case.experts, team.group, transport=transport, num_sms=work.case.sms, timeout=timeout
    ) as dispatcher:
        plan, footprint = _first_round_trip(dispatcher, work)

        x = work.new_tokens()
        rows = redispatch(x, plan)()
        dispatcher.check()
        work.check_dispatched("dispatch on a saved plan", rows)
        del rows
        team.synchronize()

        rows = work.new_expert_outputs()
        y = dispatcher.combine(rows, plan)
        dispatcher.check()
        work.check_combined("combine", y)
        del y

        times = {
            "dispatch_us": timer.time_us(lambda: redispatch(x, plan)()),
            "combine_us": timer.time_us(lambda: dispatcher.combine(rows, plan)),
            "planned_dispatch_us": timer.time_us(
                lambda: dispatcher.dispatch(x, work.topk_idx, work.topk_weights)
            ),
        }
        dispatcher.check()
        team.synchronize()
        return {"transport": dispatcher.transport, **times, **footprint}


def time_saved_dispatch(
    work: Workload, timer: Timer, transport: str, timeout: float, quantization: str | None
) -> float:
    """Check and time dispatch on a saved plan alone. Quantised rows are left as FP8."""
    with Dispatcher(
        work.case.experts,
        work.team.group,
        transport=transport,
        quantization=quantization,
        dequantize=quantization is None,
        num_sms=work.case.sms,
        timeout=timeout,
    ) as dispatcher:
        x = work.new_tokens()
        work.team.synchronize()
        plan = dispatcher.dispatch(x, work.topk_idx, work.topk_weights).plan
        x = work.new_tokens()
        rows = redispatch(x, plan)()
        dispatcher.check()
        if quantization is None:
            work.check_dispatched("dispatch on a saved plan", rows)
        else:
            scales = work.expected_scales(power_of_two=quantization.endswith("pow2"))
            work.check_quantized("FP8 dispatch on a saved plan", rows, scales)
        del rows
        time_us = timer.time_us(lambda: redispatch(x, plan)())
        dispatcher.check()
        work.team.synchronize()
        return time_us


def _first_round_trip(dispatcher: Dispatcher, work: Workload) -> tuple[Any, dict[str, Any]]:
    """Check a dispatch. Returns its plan, and what it and a combine take of the GPU."""
    team = work.team
    x = work.new_tokens()
    if team.on_gpu:
        torch.cuda.reset_peak_memory_stats()
        allocated_before = torch.cuda.memory_allocated()
    team.synchronize()
    got = dispatcher.dispatch(x, work.topk_idx, work.topk_weights)
    dispatcher.combine(got.tokens, got.plan)
    dispatcher.check()
    peak = torch.cuda.max_memory_allocated() - allocated_before if team.on_gpu else None

    work.check_dispatched("dispatch", got.tokens)
    work.check_weights("dispatch", got.weights)
    peaks, windows = zip(*team.gather((peak, dispatcher.window_bytes)), strict=True)
    has_kernels = dispatcher.transport == "peer"
    return got.plan, {
        "sms": dispatcher.num_sms if has_kernels else None,
        "window_bytes": max(windows) if has_kernels else 0,
        "peak_bytes": max(peaks) if team.on_gpu else None,
    }
