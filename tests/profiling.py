"""The kernels that have run on the GPU, by PyTorch's profiler."""

import contextlib
import json
import math
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch


class Kernel(NamedTuple):
    name: str
    num_blocks: int
    shared_bytes: int
    start: float
    end: float


@contextlib.contextmanager
def profiled_kernels(containing="ep::"):
    """Gives a list, filled when the block ends: those with that in their names, as they started."""
    seen = []
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield seen
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    for event in sorted((e for e in events if e.get("cat") == "kernel"), key=lambda e: e["ts"]):
        if containing in event["name"]:
            launch, start = event["args"], event["ts"]
            shape = math.prod(launch["grid"]), launch["shared memory"]
            seen.append(Kernel(event["name"], *shape, start, start + event["dur"]))
