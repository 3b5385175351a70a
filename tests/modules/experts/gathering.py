"""A layer on one rank, whose GEMMs gather their rows from x."""

from unittest import mock

import torch

import ep_layers as ep
from ep_layers.modules.experts import gather
from tests.modules import definition
from tests.modules.dense import assert_near
from tests.modules.experts.problems import assert_same_bits, launches


def check_gather(sizes, num_tokens, **options):
    """It matches the definition, has the bits of dispatched rows, and copies and keeps no rows."""
    torch.manual_seed(0)
    options["renormalize"] = False  # or a token's only route would give the router no gradient
    layer = ep.EPMoELayer(*sizes, **options)
    like, hidden, top_k = layer.experts.down_proj, layer.hidden_size, layer.top_k
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    x, grad = like.new_empty(2, num_tokens, hidden).normal_()
    ids = torch.randint(-1, layer.num_experts, (num_tokens, top_k), device=like.device)
    leaves, kept = {"x": x.requires_grad_(), **dict(layer.named_parameters())}, []

    def keep(tensor):
        kept.append(tensor)
        return tensor

    def step():
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            y = layer(x, ids)
        # Column-major, as a transpose after the layer would make it.
        grads = torch.autograd.grad(y, list(leaves.values()), grad.T.contiguous().T)
        return {"y": y, **dict(zip(leaves, grads, strict=True))}

    with launches() as seen:
        results = step()
    wide = [problem for _, problem in seen if problem.a.shape[1] == hidden]
    assert wide and all(p.row_index is not None and len(p.a) <= num_tokens for p in wide)
    given = {leaf.untyped_storage().data_ptr() for leaf in leaves.values()}
    kept_rows = [t for t in kept if t.shape[1:] == (hidden,) and t.dtype == x.dtype]
    assert {t.untyped_storage().data_ptr() for t in kept_rows} <= given
    if x.is_cuda:  # the interpreter sums a transposed product in another order
        with mock.patch.object(gather, "only_copies", return_value=False):
            assert_same_bits(step(), results)
    layer.dispatcher.check()

    exact = definition.leaves(leaves)
    y = definition.layer(exact, exact["x"][None], top_k, options, ids.cpu()[None])[0][0]
    y.backward(grad.cpu().double())
    for name, have in results.items():
        assert_near(have, y if name == "y" else exact[name].grad, like.dtype, name)
