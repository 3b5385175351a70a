"""The shapes that a run measures."""

import argparse
import itertools
from dataclasses import dataclass, fields, replace

from ep_layers.errors import InvalidInput

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class Case:
    """One shape. The fields are named after their flags; `tokens` and `sms` are per rank."""

    tokens: int
    hidden: int
    top_k: int
    experts: int
    dtype: str
    routing: str
    sms: int | None

    def __str__(self) -> str:
        text = f"T={self.tokens} H={self.hidden} K={self.top_k} E={self.experts} {self.dtype}"
        if self.routing != "uniform":
            text += f" {self.routing}"
        return f"{text} SMs={self.sms}" if self.sms else text


def list_cases(args: argparse.Namespace, num_ranks: int, on_gpu: bool) -> list[Case]:
    """Every combination of the flags' values and, with --suite, the variations on each."""
    if on_gpu:
        default = Case(4096, 7168, 8, 32 * num_ranks, "bf16", "uniform", None)
    else:
        default = Case(256, 256, 2, 4 * num_ranks, "bf16", "uniform", None)
        if args.sms:
            raise InvalidInput("--sms needs a GPU; leave it out on CPU")
    values = [getattr(args, f.name) or [getattr(default, f.name)] for f in fields(Case)]
    cases = [Case(*combination) for combination in itertools.product(*values)]
    if args.suite:
        cases = [varied for case in cases for varied in _suite(case, num_ranks, on_gpu)]
    for case in cases:
        _validate(case, num_ranks)
    return list(dict.fromkeys(cases))


def _suite(case: Case, num_ranks: int, on_gpu: bool) -> list[Case]:
    if on_gpu:
        case = replace(case, sms=case.sms or 16)
    few_tokens = max(case.tokens // 4, 1)
    return [
        case,
        *(replace(case, sms=sms) for sms in (8, 4) if on_gpu),
        replace(case, tokens=few_tokens),
        replace(case, tokens=10 * few_tokens),
        replace(case, hidden=4096, top_k=2, experts=max(num_ranks, 2)),
        replace(case, hidden=2048, top_k=8, experts=16 * num_ranks),
        replace(case, routing="skewed"),
    ]


def _validate(case: Case, num_ranks: int) -> None:
    if case.experts % num_ranks:
        raise InvalidInput(
            f"{case.experts} experts cannot be split among {num_ranks} ranks; "
            f"make --experts a multiple of {num_ranks}"
        )
    if case.top_k > case.experts:
        raise InvalidInput(
            f"--top-k is {case.top_k}, but --experts is {case.experts}; lower it or add experts"
        )
