"""Chunks share one cast of the experts' weights and one gradient, and hold few rows."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ep_layers as ep
from tests.modules.experts.problems import Problem, check_chunks


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.bytes, self._live = 0, weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        if not any(result.alias_info for result in func._schema.returns):
            self._live |= {t.untyped_storage() for t in tree_leaves(out) if torch.is_tensor(t)}
        self.bytes = max(self.bytes, sum(storage.nbytes() for storage in self._live))
        return out


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tokens", "width"), [(32, 128), (512, 8)], ids=["weights", "rows"])
def test_chunks_add_at_most_one_chunks_rows(device, tokens, width):
    layer = ep.EPMoELayer(256, width, 8, 4, device=device)
    x = torch.randn(tokens, 256, device=device, requires_grad=True)

    def peak(num_chunks, training):
        layer.num_chunks = num_chunks
        with Peak() as peak:
            with torch.autocast(device, torch.bfloat16), torch.set_grad_enabled(training):
                y = layer(x)
            if training:
                torch.autograd.grad(y.sum(), [x, *layer.parameters()])
        return peak.bytes

    for training in False, True:
        plain = peak(1, training)
        for num_chunks in 2, 4:
            chunk_rows = tokens // num_chunks * 4 * 256 * 2
            small = 128 * num_chunks  # each chunk's counts, and its GEMMs' counter
            assert peak(num_chunks, training) <= plain + chunk_rows + small, (training, num_chunks)


def test_the_eager_experts_add_in_place():
    for spare in 0, 3:
        check_chunks(Problem([5, 0, 0, 3, 0], 24, 8, bias=True, spare=spare, device="cpu"), False)


@pytest.mark.parametrize("frozen", ["", "gate_up_proj", "down_proj"])
def test_each_backward_pass_gives_a_weight_one_gradient(frozen):
    layer, x = ep.EPMoELayer(16, 8, 4, 2), torch.randn(9, 16, requires_grad=True)
    if frozen:
        getattr(layer.experts, frozen).requires_grad_(False)
    weights = [weight for weight in layer.experts.parameters() if weight.requires_grad]
    want = torch.autograd.grad(layer(x).sum(), weights)
    seen = {weight: [] for weight in weights}
    for weight in weights:
        weight.register_hook(lambda grad, weight=weight: seen[weight].append(grad.clone()))
    layer.num_chunks = 3
    loss = layer(x).sum()
    torch.autograd.grad(loss, x, retain_graph=True)  # must leave nothing behind
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(list(seen.values()), [[grad, grad] for grad in want])
