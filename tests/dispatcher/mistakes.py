"""Mistakes that one rank makes in a call, and the check that every rank gets the same error."""

import re

import torch

import ep_layers as ep
from tests.reference import World
from tests.trip import Trip, caught, make_dispatcher

CULPRIT = 2


def _with_id(value):
    def spoil(x, ids, weights):
        ids = ids.clone()
        ids[11, 1] = value
        return x, ids, weights

    return spoil


def _one_more_token(*args):
    return [torch.cat([arg, arg[:1]]) for arg in args]


# name: (what the culprit does to its arguments, the error, what its message must hold)
BAD_DISPATCHES = {
    "id_E": (_with_id(8), ep.InvalidInput, ["8", "11"]),
    "id_minus_2": (_with_id(-2), ep.InvalidInput, ["-2", "8"]),
    "id_valid_in_32_bits": (_with_id(2**32 + 1), ep.InvalidInput, ["4294967297"]),
    "too_many_tokens": (_one_more_token, ep.CapacityExceeded, ["17", "16"]),
    "hidden": (lambda x, i, w: (x[:, :128], i, w), ep.RankMismatch, ["128", "256"]),
    "dtype": (lambda x, i, w: (x.half(), i, w), ep.RankMismatch, ["float16", "bfloat16"]),
    "x_needs_no_grad": (lambda x, i, w: (x.detach(), i, w), ep.RankMismatch, ["gradients"]),
    "weights_need_no_grad": (lambda x, i, w: (x, i, w.detach()), ep.RankMismatch, ["gradients"]),
    "float_ids": (lambda x, i, w: (x, i.float(), w), ep.InvalidInput, ["topk_idx", "float32"]),
    "short_ids": (lambda x, i, w: (x, i[:9], w[:9]), ep.InvalidInput, ["9", "16"]),
    "narrow_weights": (lambda x, i, w: (x, i, w[:, :1]), ep.InvalidInput, ["topk_weights"]),
    "no_weights": (lambda x, i, w: (x, i, None), ep.InvalidInput, ["topk_weights"]),
}
BAD_COMBINES = {
    "short_rows": (lambda r, p, w: (r[:3], p, w), ep.InvalidInput, ["3"]),
    "short_weights": (lambda r, p, w: (r, p, w[:3]), ep.InvalidInput, ["3", "weights"]),
    "hidden": (lambda r, p, w: (r[:, :128], p, w), ep.RankMismatch, ["128", "256"]),
    "dtype": (lambda r, p, w: (r.float(), p, w), ep.RankMismatch, ["float32", "bfloat16"]),
    "unweighted": (lambda r, p, w: (r, p), ep.RankMismatch, ["weights"]),
    "rows_need_no_grad": (lambda r, p, w: (r.detach(), p, w), ep.RankMismatch, ["gradients"]),
}


def assert_same_error(errors, kind, words):
    __tracebackhide__ = True
    assert None not in errors
    assert all(error == errors[0] for error in errors), errors
    assert errors[0].kind is kind, errors[0]
    for word in words:
        assert re.search(rf"(?<![\w-]){re.escape(word)}(?!\w)", errors[0].message), errors[0]


def run_and_judge(ranks, body, case, *args, kind, words):
    """`body` returns its error and the result of a good call made after it."""
    __tracebackhide__ = True
    errors, afterwards = zip(*ranks.run(body, ranks.size, case, *args), strict=True)
    assert_same_error(errors, kind, words)
    World(case, ranks.size).compare(afterwards)


def arguments(env, spoil, args):
    return spoil(*args) if env.rank == CULPRIT else args


def fail_quietly(trip, args):
    """A whole step on a dispatch that fails where the host does not wait. Returns the error."""
    dispatcher = trip.dispatcher
    got = trip.call_dispatch(*args)
    y = trip.call_combine(got.tokens, got.plan, got.weights)
    y.sum().backward()
    error = caught(dispatcher.check)
    assert got.tokens_per_expert.tolist() == got.offsets.tolist() == [0] * trip.case.local_experts
    assert y.shape == args[0].shape
    assert y.isnan().all()
    return error


def bad_static_dispatch(env, case, name):
    trip = Trip(env, case)
    error = fail_quietly(trip, arguments(env, BAD_DISPATCHES[name][0], trip.dispatch_args()))
    return error, trip.run().result()


def bad_combine(env, case, name, noticed_by):
    trip = Trip(env, case).dispatch()
    y = trip.call_combine(*arguments(env, BAD_COMBINES[name][0], trip.combine_args()))
    error = caught(trip.dispatcher.check if noticed_by == "check" else trip.dispatch)
    assert len(y) == 16
    assert y.isnan().all()
    return error, trip.run().result()


def not_a_plan(env, case):
    trip = Trip(env, case).dispatch()
    plan = trip.got if env.rank == CULPRIT else trip.got.plan
    at_once = caught(lambda: trip.dispatcher.combine(trip.inputs["rows"], plan))
    later = caught(trip.dispatcher.check)
    return at_once or later, trip.run().result()


def trips_that_may_reset(env, case, count):
    """Forwarding on GPUs connects afresh after some mistakes, which other tests' graphs prevent."""
    forwards = env.ranks_per_node and env.uses_kernels
    group = env.fresh_group() if forwards else env.group
    return [Trip(env, case, make_dispatcher(env, case, ep_group=group)) for _ in range(count)]


def another_operation(env, case):
    trip = trips_that_may_reset(env, case, 1)[0].forward()
    error = caught(trip.combine if env.rank == CULPRIT else trip.dispatch, trip.dispatcher.check)
    return error, trip.run().result()
