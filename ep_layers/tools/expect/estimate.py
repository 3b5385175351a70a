"""The time that a call should take on its transport: its bytes at peak rates, and a fixed cost."""

from typing import NamedTuple

from ep_layers.tools.expect.hardware import Hardware
from ep_layers.tools.expect.traffic import FORWARDS, KERNEL_US, Prediction, Shape, link_floors_us

# docs/reference/cli.md says where these come from.
_LAUNCH_US, _REPLAYED_LAUNCH_US = 9, 2
_MESSAGE_US = 20
_HOST_EXCHANGE_US = 100
_SYNCHRONIZATION_US = 200


class _Steps(NamedTuple):
    """Those of a call with one chunk. A further chunk's steps hide behind the network."""

    launches: int
    messages: int
    host_exchanges: int


# A dispatch, a dispatch with static shapes, and a combine.
_STEPS = {
    "forwarding": (_Steps(11, 2, 0), _Steps(11, 2, 0), _Steps(7, 2, 0)),
    "collective": (_Steps(95, 3, 4), _Steps(85, 2, 2), _Steps(17, 1, 2)),
}


def fixed_costs_us(transport: str, shape: Shape) -> tuple[float, float]:
    """Of dispatch and of combine. A low-latency call is taken to replay in a CUDA graph."""
    if transport == "peer":  # one kernel
        return KERNEL_US, KERNEL_US

    def cost_of(steps: _Steps) -> float:
        if shape.mode == "low_latency":
            return steps.launches * _REPLAYED_LAUNCH_US + steps.messages * _MESSAGE_US
        on_host = steps.launches * _LAUNCH_US + steps.host_exchanges * _HOST_EXCHANGE_US
        return on_host + steps.messages * _MESSAGE_US

    dynamic, static, combine = _STEPS["forwarding" if transport in FORWARDS else transport]
    dispatch = cost_of(static) if shape.max_tokens else cost_of(dynamic) + _SYNCHRONIZATION_US
    return dispatch, cost_of(combine)


def moving_us(hardware: Hardware, prediction: Prediction, operation: str) -> float:
    """The slowest link's time, and whatever of the others' the transport cannot run beside it."""
    floors = link_floors_us(hardware, getattr(prediction, operation))
    network, nvlink, memory = floors["network"], floors["nvlink"], floors["memory"]
    if prediction.transport in FORWARDS:  # the first or last chunk takes its hops in turn
        shorter, longer = sorted([network, max(nvlink, memory)])
        return longer + shorter / prediction.num_chunks
    if prediction.transport == "collective":  # rows are permuted before and after the message
        return max(network, nvlink) + memory
    return max(floors.values())
