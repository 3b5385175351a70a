"""How much of a transfer hides behind the experts, and what the host and chunks cost."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from statistics import median
from typing import TypeVar, cast

import torch
from torch import Tensor

from ep_layers import _torch_internals as internals
from ep_layers.dispatcher import Dispatcher
from ep_layers.errors import InvalidInput
from ep_layers.modules.experts.experts import Experts
from ep_layers.modules.layer import EPMoELayer
from ep_layers.tools.bench.cases import DTYPES, LayerCase, TransferCase
from ep_layers.tools.bench.harness.session import Session
from ep_layers.tools.bench.harness.workload import Workload
from ep_layers.tools.bench.report.results import Figures
from ep_layers.tools.bench.suites.layer import TrainingStep, check_close

_TRANSFER_SMS = (4, 8, 12, 16)
_REPEAT_US = 20_000
_FEW_TOKENS = 128
_LATE_US = 5000
_HOST_CALLS = 20  # few enough that no queue of launches fills up
_HOST_SAMPLES = 15
_SLEEP_CYCLES = 2_000_000

_T = TypeVar("_T")
_Start = Callable[[], Callable[[], Tensor]]


def run(session: Session[LayerCase]) -> None:
    args, ranks = session.args, session.ranks
    session.report["max_connections"] = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")
    counts: Sequence[int | None] = [None]
    if ranks.on_gpu:
        share = min(ranks.gather(ranks.num_device_sms // len(ranks.device_mates)))
        counts = asked = sorted(args.sms or [sms for sms in _TRANSFER_SMS if sms < share] or [1])
        if asked[-1] >= share:
            raise InvalidInput(
                f"--sms {asked[-1]} leaves the experts none of a rank's {share} SMs; lower it"
            )
    middle, layer = counts[(len(counts) - 1) // 2], lru_cache(maxsize=1)(_OverlappedLayer)
    measurements = {
        "overlap": lambda session, case: layer(session, case).hiding(counts),
        "late_peer": lambda session, case: layer(session, case).late_peer(middle),
        "host": lambda session, case: layer(session, case).host(),
        "chunks": lambda session, case: layer(session, case).chunks(args.chunks or [2], middle),
    }
    for case in session.results:
        for name, measurement in measurements.items():
            if not session.measure(name, measurement, [case]):
                return


class _OverlappedLayer:
    """One case's layer, and the measurements that share its weights."""

    def __init__(self, session: Session[LayerCase], case: LayerCase) -> None:
        self._session, self._ranks = session, session.ranks
        self._timer = replace(session.timer, repeat_us=_REPEAT_US)
        self._case = TransferCase(case.tokens, case.hidden, case.top_k, case.experts, case.dtype)
        torch.manual_seed(0)
        self._layer = EPMoELayer(
            case.hidden,
            case.width,
            case.experts,
            case.top_k,
            ep_group=self._ranks.group,
            device=self._ranks.device,
            dtype=getattr(torch, DTYPES[case.dtype]),
            transport=session.args.transport,
            timeout=session.args.timeout,
        )
        self._experts = cast(Experts, self._layer.experts)
        torch.manual_seed(1 + self._ranks.rank)

    def hiding(self, sm_counts: Sequence[int | None]) -> Figures:
        work, rows = Workload(self._case, self._ranks), []
        for sms in sm_counts:
            with self._static(work, sms) as dispatcher:
                rows += self._hiding(work, dispatcher, self._budget(sms))
                transport = dispatcher.transport
        return {"transport": transport, "rows": rows}

    @torch.no_grad()
    def late_peer(self, sms: int | None) -> Figures:
        """The last rank is late by as long as the first computes between its start and hook."""
        if self._ranks.num_ranks == 1:
            return {"skipped": "it needs --ranks 2 or more"}
        work = self._few_tokens()
        figures = {}
        for mode in "normal", "low_latency":
            with self._static(work, sms, mode) as dispatcher:
                figures[mode] = self._late_peer(work, dispatcher, sms)
        return figures

    def host(self) -> Figures:
        work = self._few_tokens()
        x, routes = work.new_tokens().requires_grad_(), work.routes
        small, timer = torch.ones(8, device=self._ranks.device), self._timer
        samples = _HOST_SAMPLES if self._ranks.on_gpu else timer.repeats
        calls = timer.iterations or _HOST_CALLS
        host_us = partial(timer.host_us, samples=samples, calls=calls, lead_in=True)
        with self._static(work, None) as dispatcher:

            def blocking() -> Tensor:
                got = dispatcher.dispatch(x, *routes)
                return dispatcher.combine(got.tokens, got.plan, got.weights)

            def hooked() -> Tensor:
                got = dispatcher.start_dispatch(x, *routes)()
                return dispatcher.start_combine(got.tokens, got.plan, got.weights)()

            figures = {"small_operation_us": host_us(lambda: small + small)}
            for name, pair in ("blocking", blocking), ("hooked", hooked):
                with torch.no_grad():
                    work.check_combined(name, pair())
                    figures[f"{name}_no_grad_us"] = host_us(pair)
                figures[f"{name}_us"] = host_us(pair)
            dispatcher.check()
        return figures

    def chunks(self, counts: Sequence[int], sms: int | None) -> Figures:
        """The layer with its defaults, and the layer in chunks with `sms` set aside."""
        case, layer, default = self._case, self._layer, self._layer.dispatcher
        weight = next(self._experts.parameters())
        x, grad = (weight.new_empty(case.tokens, case.hidden).normal_() for _ in "xg")
        training = TrainingStep(layer, x.requires_grad_(), grad, list(layer.parameters()))
        narrow = self._session.dispatcher(replace(case, sms=sms))

        def in_chunks(count: int, operation: Callable[[], _T]) -> _T:
            layer.num_chunks, layer.dispatcher = count, default if count == 1 else narrow
            self._experts.num_sms = None if count == 1 else self._budget(sms)
            return operation()

        def peak_bytes(count: int, operation: Callable[[], object]) -> int | None:
            return self._timer.with_peak_bytes(partial(in_chunks, count, operation))[1]

        steps = {count: partial(in_chunks, count, training) for count in sorted({1, *counts})}
        for count, step in list(steps.items())[1:]:
            check_close(f"{count} chunks", step(), steps[1](), "one chunk")
        times = self._timer.rounds_us({str(count): step for count, step in steps.items()})
        rows = [
            {
                "chunks": count,
                "sms": None if count == 1 else sms,
                "step_us": median(times[str(count)]),
                "chunk_rows_bytes": x.nbytes * case.top_k // count,
                "forward_peak_bytes": peak_bytes(count, partial(layer, x)),
                "step_peak_bytes": peak_bytes(count, training),
            }
            for count in steps
        ]
        default.check()
        return {"rows": rows}

    def _hiding(self, work: Workload, dispatcher: Dispatcher, budget: int | None) -> list[Figures]:
        """One micro-batch's experts beside another's dispatch, and beside its combine."""
        x, routes = work.new_tokens().requires_grad_(), work.routes
        got = dispatcher.dispatch(x.detach(), *routes)
        dispatcher.check()
        work.check_dispatched("dispatch", got.tokens[: work.num_rows])
        passes = partial(_passes, gradients={t.shape: t.detach() for t in (x, got.tokens)})
        got.tokens.requires_grad_()
        rows = got.tokens.detach().clone().requires_grad_()

        def start_dispatch() -> Callable[[], Tensor]:
            hook = dispatcher.start_dispatch(x, *routes)
            return lambda: hook().tokens

        def experts(sms: int | None) -> list[Tensor]:
            self._experts.num_sms = sms
            return [self._experts(got)]

        def alone(start: _Start) -> list[Tensor]:
            return [start()()]

        def both(start: _Start, sms: int | None) -> list[Tensor]:
            hook = start()
            return [*experts(sms), hook()]

        transfers: dict[str, tuple[_Start, Tensor]] = {
            "dispatch": (start_dispatch, x),
            "combine": (partial(dispatcher.start_combine, rows, got.plan), rows),
        }
        leaves = [got.tokens, *self._experts.parameters()]
        operations = passes("compute", partial(experts, budget), leaves)
        operations |= passes("all_sms", partial(experts, None), leaves)
        for name, (start, leaf) in transfers.items():
            operations |= passes(name, partial(alone, start), [leaf])
            for label, sms in ("both", budget), ("unlimited", None):
                operations |= passes(f"{label} {name}", partial(both, start, sms), [*leaves, leaf])

        def real(results: Sequence[Tensor]) -> list[Tensor]:
            """Without the spare rows of static shapes."""
            spare = got.tokens.shape
            return [t.detach()[: work.num_rows] if t.shape == spare else t for t in results]

        pairs = [(way, name) for way in ("forward", "backward") for name in transfers]
        for way, name in pairs:
            apart = [*operations[f"{way} compute"](), *operations[f"{way} {name}"]()]
            together = operations[f"{way} both {name}"]()
            with torch.no_grad():
                check_close(f"{name}, {way}", real(together), real(apart), "the lone call")
            del apart, together

        @torch.no_grad()
        def line_up() -> None:
            if self._ranks.num_ranks > 1:
                dispatcher.dispatch(x[:1], *(part[:1] for part in routes))

        load = operations["forward compute"]
        times, host_bound = self._timer.under_load_us(operations, load, line_up)
        dispatcher.check()
        return [
            {
                "sms": dispatcher.num_sms,
                "expert_sms": budget,
                "pass": way,
                "transfer": name,
                "all_sms_us": times[f"{way} all_sms"],
                "compute_us": times[f"{way} compute"],
                "communication_us": times[f"{way} {name}"],
                "both_us": times[f"{way} both {name}"],
                "unlimited_us": times[f"{way} unlimited {name}"],
                "host_bound": host_bound,
            }
            for way, name in pairs
        ]

    def _late_peer(self, work: Workload, dispatcher: Dispatcher, sms: int | None) -> Figures:
        ranks, experts = self._ranks, self._experts
        inputs = work.new_tokens(), *work.routes
        got = dispatcher.dispatch(*inputs)
        dispatcher.check()
        experts.num_sms = sms and ranks.num_device_sms - sms * len(ranks.device_mates)
        experts(got)  # compiles

        def compute(count: int) -> None:
            for _ in range(count if ranks.rank == 0 else 0):
                experts(got)

        count = max(round(_LATE_US / self._timer.rough_time_us(partial(compute, 1))), 1)
        compute_us = self._timer.rough_time_us(partial(compute, count))
        sleep = self._sleeper()

        def be_late() -> None:
            if ranks.rank == ranks.num_ranks - 1:
                sleep(compute_us)

        def both() -> Tensor:
            be_late()
            hook = dispatcher.start_dispatch(*inputs)
            compute(count)
            return hook().tokens

        def line_up() -> None:
            sleep(_LATE_US / 2)  # lets the hosts get ahead
            dispatcher.dispatch(*inputs)

        work.check_dispatched("a late dispatch", both()[: work.num_rows])
        # Back to back, the next call's delay would pass during this one's work, overlap or not.
        time_us = partial(self._timer.single_time_us, line_up=line_up)
        figures = {
            "compute_us": time_us(partial(compute, count)),
            "late_us": time_us(be_late),
            "both_us": time_us(both),
        }
        dispatcher.check()
        return {"sms": dispatcher.num_sms, **figures}

    def _sleeper(self) -> Callable[[float], None]:
        """A function that holds up this rank's stream, or on CPU its host, for that many µs."""
        if not self._ranks.on_gpu:
            return lambda us: time.sleep(us / 1e6)
        sleep = internals.gpu_sleep
        cycles_per_us = _SLEEP_CYCLES / self._timer.rough_time_us(lambda: sleep(_SLEEP_CYCLES))
        return lambda us: sleep(round(us * cycles_per_us))

    def _few_tokens(self) -> Workload:
        tokens = min(self._case.tokens, _FEW_TOKENS)
        return Workload(replace(self._case, tokens=tokens), self._ranks)

    def _static(self, work: Workload, sms: int | None, mode: str = "normal") -> Dispatcher:
        case, num_rows = replace(work.case, sms=sms), max(self._ranks.gather(work.num_rows))
        return self._session.dispatcher(
            case, mode=mode, max_tokens_per_rank=case.tokens, max_recv_rows=num_rows
        )

    def _budget(self, sms: int | None) -> int | None:
        """What a transfer leaves of this rank's share of its GPU."""
        return sms and self._ranks.num_device_sms // len(self._ranks.device_mates) - sms


def _passes(
    name: str,
    forward: Callable[[], list[Tensor]],
    leaves: list[Tensor],
    gradients: dict[torch.Size, Tensor],
) -> dict[str, Callable[[], Sequence[Tensor]]]:
    """`forward`, and the backward of one call of it, whose outputs take `gradients` by shape."""
    outputs = forward()
    given = [gradients[output.shape] for output in outputs]
    backward = partial(torch.autograd.grad, outputs, leaves, given, retain_graph=True)
    return {f"forward {name}": forward, f"backward {name}": backward}
