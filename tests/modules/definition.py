"""The layer's options as the manual defines them, token by token, in float64."""

import itertools
import math

import torch
import torch.nn.functional as F

LOSSES = ("aux_loss", "seq_aux_loss", "z_loss")
MARGIN = 2e-6


def _best(keys, count):
    """The ids of the largest of {id: key}; ties go to the lowest."""
    ranked = sorted(keys, key=lambda i: (-keys[i], i))
    for a, b in itertools.pairwise(ranked[: count + 1]):
        assert not 0 < keys[a] - keys[b] < MARGIN, "float32 may rank these either way: reseed"
    return ranked[:count]


def _choose(scores, top_k, options):
    keys = dict(enumerate(scores))
    if num_groups := options.get("num_groups"):
        size, counted = len(scores) // num_groups, 2 if options.get("score") == "sigmoid" else 1
        groups = [sorted(scores[g * size : (g + 1) * size]) for g in range(num_groups)]
        merits = {g: sum(group[-counted:]) for g, group in enumerate(groups)}
        allowed = _best(merits, options["top_groups"])
        keys = {e: key for e, key in keys.items() if e // size in allowed}
    return _best(keys, top_k)


def _balance(probs, ids):
    loads = torch.bincount(ids[ids >= 0], minlength=probs.shape[1]).double()
    return len(loads) * (loads / loads.sum().clamp(min=1)) @ probs.mean(0)


def route(state, x, top_k, options, ids=None, padding=None):
    """For x [S, L, H]: routes and weights [S, L, K], and the statistics, with the losses."""
    real = torch.ones(x.shape[:2], dtype=torch.bool) if padding is None else ~padding
    logits = F.linear(x.where(real[..., None], 0), state["router.weight"], state.get("router.bias"))
    scores = logits.sigmoid() if options.get("score") == "sigmoid" else logits.softmax(-1)
    if ids is None:
        keys = scores + state.get("router.expert_bias", 0)
        if not options.get("num_groups") and "router.expert_bias" not in state:
            keys = logits
        chosen = [_choose(row, top_k, options) for row in keys.flatten(0, 1).tolist()]
        ids = torch.tensor(chosen, dtype=torch.int64).view(*x.shape[:2], top_k)
    ids = ids.long().where(real[..., None], -1)
    weights = scores.gather(-1, ids.clamp(min=0)) * (ids >= 0)
    if options.get("renormalize", True):
        total = weights.sum(-1, keepdim=True)
        weights = weights / total.where(total > 0, 1)
    weights = weights * options.get("route_scale", 1)

    probs, zero = scores / scores.sum(-1, keepdim=True), logits.sum() * 0
    each = [_balance(p[r], i[r]) for p, i, r in zip(probs, ids, real, strict=True) if r.any()]
    losses = {
        "aux_loss": _balance(probs[real], ids[real]) if each else zero,
        "seq_aux_loss": sum(each) / len(each) if each else zero,
        "z_loss": logits[real].logsumexp(-1).square().mean() if each else zero,
    }
    stats = {name: loss for name, loss in losses.items() if options.get(f"{name}_coeff")}
    stats["tokens_per_expert"] = torch.bincount(ids[ids >= 0], minlength=scores.shape[-1])
    if factor := options.get("capacity_factor"):
        capacity = math.ceil(factor * int((ids >= 0).sum()) / scores.shape[-1])
        flat, kept = weights.flatten().tolist(), torch.zeros(ids.numel(), dtype=torch.bool)
        for expert in range(scores.shape[-1]):
            routes = (ids.flatten() == expert).nonzero().flatten().tolist()
            kept[_best({i: flat[i] for i in routes}, capacity)] = True
        stats["dropped_routes"] = (ids >= 0).sum() - kept.sum()
        ids, weights = ids.where(kept.view_as(ids), -1), weights * kept.view_as(ids)
    return ids, weights, stats


def auxiliary_loss(stats, options):
    return sum(options[f"{name}_coeff"] * stats[name] for name in LOSSES if name in stats)


def feed_forward(x, activation, up, down, up_bias=None, down_bias=None):
    pre = F.linear(x, up, up_bias)
    gate, unit = pre[..., : down.shape[1]], pre[..., -down.shape[1] :]
    if activation == "squared_relu":
        hidden = unit * unit * (unit > 0)
    elif activation == "swiglu":
        hidden = gate * gate.sigmoid() * unit
    elif activation == "geglu":
        hidden = gate / 2 * (1 + ((2 / math.pi) ** 0.5 * (gate + 0.044715 * gate**3)).tanh()) * unit
    else:
        gate = gate.clamp(max=7)
        hidden = gate * (1.702 * gate).sigmoid() * (unit.clamp(-7, 7) + 1)
    return F.linear(hidden, down, down_bias)


def layer(state, x, top_k, options, ids=None, padding=None, given=None):
    """For one rank's x [S, L, H]: the output and the statistics. `given` weighs `ids`."""
    ids, weights, stats = route(state, x, top_k, options, ids, padding)
    if given is not None:  # the router does not run, so it has no losses
        weights, stats = given.where(ids >= 0, 0), {"tokens_per_expert": stats["tokens_per_expert"]}
    x = x if padding is None else x.where(~padding[..., None], 0)
    activation = options.get("activation", "swiglu")
    up = "up_proj" if activation == "squared_relu" else "gate_up_proj"
    names = [f"experts.{name}" for name in (up, "down_proj", f"{up}_bias", "down_proj_bias")]
    y = 0
    for expert in range(len(state["router.weight"])):
        parts = [state[name][expert] for name in names if name in state]
        share = (weights * (ids == expert)).sum(-1, keepdim=True)
        y = y + share * feed_forward(x, activation, *parts)
    if options.get("shared_ffn_hidden_size"):
        names = [f"{name}.{kind}" for kind in ("weight", "bias") for name in (up, "down_proj")]
        shared = feed_forward(x, activation, *(state.get(f"shared_expert.{n}") for n in names))
        if options.get("shared_gate"):
            shared = shared * (x @ state["shared_expert.gate.weight"].T).sigmoid()
        y = y + shared
    return y if padding is None else y * ~padding[..., None], stats


def leaves(state):
    """Float64 copies, which need a gradient unless they are buffers."""
    return {
        name: value.detach().cpu().double().requires_grad_(name != "router.expert_bias")
        for name, value in state.items()
    }
