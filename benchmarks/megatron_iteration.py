"""Times training iterations of a script in examples/megatron, with each way to run its layers.

    EP_LAYERS=0 LAUNCHER="ep-layers launch --ranks 4 benchmarks/megatron_iteration.py" \\
        examples/megatron/qwen3_reduced.sh

The run changes its way every few iterations, so all ways share one start-up and one model.
"""

import runpy
import statistics
import sys
import time

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.training import training

from ep_layers.integrations.megatron import enable

WAYS = {
    "all-to-all": None,
    "--moe-ep-layers alone": {},
    "fused experts": {"fused_experts": True},
}
WARM_UP, TIMED = 2, 3  # iterations of each way


def main():
    train_step, seconds = training.train_step, []
    shares_gpu = torch.cuda.device_count() == 1

    def timed_step(forward_step, batches, chunks, *args, **kwargs):
        way, iteration = divmod(len(seconds), WARM_UP + TIMED)
        name, options = list(WAYS.items())[way]
        layers = [m for chunk in chunks for m in chunk.modules() if isinstance(m, MoELayer)]
        if layers and options is not None and not iteration:
            enable(layers, num_sms=16 if shares_gpu else None, **options)
        dist.barrier()
        torch.cuda.synchronize()
        began = time.perf_counter()
        result = train_step(forward_step, batches, chunks, *args, **kwargs)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
        if iteration == WARM_UP + TIMED - 1 and dist.get_rank() == 0:
            print(f"result: {name},{statistics.median(seconds[-TIMED:]) * 1e3:.0f} ms", flush=True)
        return result

    training.train_step = timed_step
    iterations = len(WAYS) * (WARM_UP + TIMED)
    sys.argv = [*sys.argv[1:], "--train-iters", str(iterations), "--eval-iters", "0"]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
