"""With max_recv_rows the host never waits, and a layer's step is one CUDA graph."""

import gc

import pytest
import torch

import ep_layers as ep
from tests.backends import NO_GROUP, on, on_ranks
from tests.modules.cases import Case, Trial

pytestmark = [on("peer"), pytest.mark.usefixtures("grouped_gemm")]


@on_ranks(4)
def test_the_host_never_waits(env):
    trial = Trial(env, Case(static=True, autocast=True, routing="replayed", padding=True))
    trial.run()
    trial.layer.zero_grad()
    inputs = trial.device_inputs(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = trial.forward(inputs)
        y.backward(inputs["grad"])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    trial.compare({1: (inputs, y)})


@on_ranks([4, NO_GROUP])
def test_a_step_replays_with_new_routing(env):
    trial = Trial(env, Case(static=True))
    scale = torch.ones((), device=env.device)
    ep.set_aux_loss_scale(trial.layer, scale)
    inputs = trial.device_inputs()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        trial.run()
    trial.layer.zero_grad()
    gc.collect()  # what earlier tests left behind must not be freed during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        y = trial.forward(inputs)
        y.backward(inputs["grad"])
    for step in 1, 2, 3:
        with torch.no_grad():
            for name, value in trial.device_inputs(step).items():
                inputs[name].copy_(value)
        scale.fill_(step)
        graph.replay()
        trial.compare({step: (inputs, y)}, aux_scale=step)
