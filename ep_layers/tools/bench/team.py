"""The ranks of a benchmark: where they run, and how they keep in step."""

import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ep_layers.tools.launch import Placement
from ep_layers.tools.sharing import shared_gpu_env

_Result = TypeVar("_Result")


class WrongResult(Exception):
    """An operation ended normally, with the wrong values."""


class StepFailed(Exception):
    """A step failed on some rank, and every rank knows it.

    `in_step` is true where the ranks only found wrong values, and so can go on together.
    """

    def __init__(self, message: str, in_step: bool) -> None:
        super().__init__(message)
        self.in_step = in_step


@dataclass(frozen=True)
class _Failure:
    message: str
    in_step: bool
    trace: str


class Team:
    """Joins the launcher's ranks over gloo, so that keeping in step costs the GPUs nothing."""

    def __init__(self, on_gpu: bool, timeout: float) -> None:
        # Longer than the Dispatcher's timeout, so that its more telling error comes first.
        self._patience = timedelta(seconds=timeout + 60)
        dist.init_process_group("gloo", timeout=self._patience)
        self.rank = dist.get_rank()
        self.num_ranks = dist.get_world_size()
        self.on_gpu = on_gpu
        # What is measured gets a group of its own, and cannot get in the way of `gather`.
        self.group = self.new_group()
        self.device = torch.device("cpu")
        self.device_mates = [self.rank]  # the ranks that use our GPU
        self.num_device_sms = 0
        self.uses_mps = False
        self.hardware = Placement(self.num_ranks, 0).describe()
        if on_gpu:
            self._take_gpu()

    def _take_gpu(self) -> None:
        index = int(os.environ.get("LOCAL_RANK", self.rank)) % torch.cuda.device_count()
        self.device = torch.device("cuda", index)
        torch.cuda.set_device(self.device)
        properties = torch.cuda.get_device_properties(self.device)
        self.num_device_sms = properties.multi_processor_count
        gpus = self.gather(str(properties.uuid))
        self.device_mates = [rank for rank, gpu in enumerate(gpus) if gpu == gpus[self.rank]]
        placement = Placement(self.num_ranks, len(set(gpus)))
        self.hardware = placement.describe(short_gpu_name(properties.name))
        if placement.shares_gpus:
            for name, value in shared_gpu_env(self.rank, index).items():
                os.environ.setdefault(name, value)  # plain torchrun has not set them
            pipes = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps")
            self.uses_mps = os.path.exists(os.path.join(pipes, "control"))
            if not self.uses_mps:
                self.hardware += ", without MPS"

    def new_group(self) -> Any:
        """All ranks again. Its Dispatchers share no window with those of another group."""
        return dist.new_group(backend="gloo", timeout=self._patience)

    def gather(self, value: Any = None) -> list[Any]:
        """Every rank's value. As the only way the ranks meet, it also spreads failures."""
        values: list[Any] = [None] * self.num_ranks
        dist.all_gather_object(values, value)
        if failures := [value for value in values if isinstance(value, _Failure)]:
            worst = min(failures, key=lambda failure: failure.in_step)
            if self.rank == 0 and not worst.in_step:
                print(worst.trace, end="", file=sys.stderr)
            raise StepFailed(worst.message, worst.in_step)
        return values

    def attempt(self, step: Callable[[], _Result]) -> _Result:
        """Run a step on every rank. If it raises on any, raise StepFailed on all."""
        outcome = None
        try:
            result = step()
        except StepFailed:
            raise
        except Exception as error:
            message = f"rank {self.rank}: {type(error).__name__}: {error}"
            outcome = _Failure(message, isinstance(error, WrongResult), traceback.format_exc())
        self.gather(outcome)
        return result

    def synchronize(self) -> None:
        """Wait until no rank has work in flight."""
        if self.on_gpu:
            torch.cuda.synchronize()
        self.gather()

    def close(self) -> None:
        dist.destroy_process_group()


def short_gpu_name(name: str) -> str:
    """'NVIDIA H100 80GB HBM3' is an 'H100'."""
    return re.sub(r"^NVIDIA |[ -]\d+GB\b.*", "", name)
