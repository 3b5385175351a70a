"""The host's time for a training step of the example's model under DDP.

    ep-layers launch --ranks 2 benchmarks/training_step.py

The model is so small that a GPU waits for the host throughout, so wall time is host time. To
compare two versions, put each on PYTHONPATH in turn, several times.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import ep_layers as ep

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from job import main
from transformer import Transformer


def measure(job, args):
    ep_group, replicas = job.expert_groups(args.ep_size or job.size)
    torch.manual_seed(0)
    sizes = {"moe_ffn_hidden_size": 128, "num_experts": 8, "top_k": 2}
    model = Transformer(2, 128, **sizes, ep_group=ep_group, aux_loss_coeff=0.01).to(job.device)
    if job.group is not None:
        ep.prepare_ddp(model, expert_dp_group=replicas)
        model = DistributedDataParallel(model, process_group=job.group)
    optimizer = ep.prepare_optimizer(torch.optim.AdamW(model.parameters(), fused=True))
    tokens = torch.randint(256, (8, 65), device=job.device)

    def passes():
        with torch.autocast(job.device.type, torch.bfloat16, enabled=job.device.type == "cuda"):
            logits = model(tokens[:, :-1])
        F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()

    phases = {
        "passes": passes,
        "clip": lambda: ep.clip_grad_norm_(model.parameters(), 1.0),
        "step": optimizer.step,
        "zero_grad": optimizer.zero_grad,
    }
    steps = []
    for _ in range(args.steps):
        steps.append({})
        for name, phase in phases.items():
            began = time.perf_counter()
            phase()
            steps[-1][name] = 1e6 * (time.perf_counter() - began)
        steps[-1]["total"] = sum(steps[-1].values())
    warm = steps[len(steps) // 5 :]
    medians = {f"{name}_us": round(statistics.median(s[name] for s in warm)) for name in warm[0]}
    job.say(json.dumps(medians))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--ep-size", type=int, help="ranks that share the experts (all)")
    main(measure, parser.parse_args())
