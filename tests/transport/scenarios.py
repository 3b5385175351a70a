"""Sequences of calls that the tests of several transports share."""

import contextlib
import dataclasses
import itertools
import random
from unittest import mock

import torch

from tests.dispatcher.mistakes import CULPRIT
from tests.trip import Captured, Trip, caught, delay, make_dispatcher, poison


def seeds(case, count):
    return [case.but(seed=seed, routing="holes") for seed in range(count)]


def fresh_trip(env, case, *, backward=True, **options):
    """A Trip on a group of its own."""
    dispatcher = make_dispatcher(env, case, ep_group=env.fresh_group(), **options)
    return Trip(env, case, dispatcher, backward=backward)


def warm_trips(env, cases, **options):
    """Trips on one Dispatcher, which has connected and whose window fits the first."""
    dispatcher = make_dispatcher(env, cases[0])
    Trip(env, cases[0].but(seed=99), dispatcher).run().result()
    return [Trip(env, case, dispatcher, **options) for case in cases]


def start(trip, step):
    """Starts a step, and returns a hook that files its result in the Trip."""
    if step == "dispatch":
        hook = trip.dispatcher.start_dispatch(*trip.dispatch_args())
        return lambda: setattr(trip, "got", hook())
    hook = trip.dispatcher.start_combine(*trip.combine_args())
    return lambda: setattr(trip, "y", hook())


def many_in_flight(env, cases, slow_rank):
    trips, order = warm_trips(env, cases), random.Random(env.rank)
    for step in "dispatch", "combine":
        hooks = []
        for trip in trips:
            hooks.append(start(trip, step))
            if env.rank == slow_rank:  # it has sent, so the others can go on, but has not received
                delay(env, 5)
        order.shuffle(hooks)
        for hook in hooks:
            hook()
    return [trip.backward().result() for trip in trips]


def held_while_others_pass(env, cases, step):
    held, *others = warm_trips(env, cases)
    if step == "combine":
        held.dispatch()
    hook = start(held, step)
    for trip in others:
        if env.rank == 1:
            delay(env, 5)
        trip.run()
    hook()
    (held.combine() if step == "dispatch" else held).backward()
    return [trip.result() for trip in (held, *others)]


def interleaved(env, cases, fresh):
    group = env.fresh_group() if fresh and env.backend == "peer" else env.group
    trips = [Trip(env, case, make_dispatcher(env, case, ep_group=group)) for case in cases]
    for _ in range(2):  # connecting and growing, and then settled
        for step in "dispatch", "combine":
            delay(env, 3 * (env.rank == 1))
            for hook in reversed([start(trip, step) for trip in trips]):
                hook()
        for trip in trips:
            trip.backward()
    return [trip.result() for trip in trips], trips[0].dispatcher.window_bytes


def one_rank_needs_more(env, case, step):
    trip = Trip(env, case, make_dispatcher(env, case, ep_group=env.fresh_group(), timeout=3))
    trip.run().result()
    rows, *rest = trip.dispatch_args() if step == "dispatch" else trip.combine_args()
    rows = rows.repeat(1, 256) if env.rank == CULPRIT else rows
    error = caught(lambda: getattr(trip, f"call_{step}")(rows, *rest), trip.dispatcher.check)
    return error, trip.run().result()


def replay_past_a_hook(env, cases, step):
    captured = Captured(env, cases[0], make_dispatcher(env, cases[0]))
    eager, results = Trip(env, cases[0], captured.trip.dispatcher).run(), []
    for case in cases[1:]:
        delay(env, 3 * (env.rank == 1))
        start(eager, step)
        results.append(captured.replay(case))
    return [eager.run().result(), *results]


def poisoned_steps(env, cases):
    dispatcher = make_dispatcher(env, cases[0])
    Trip(env, cases[0], dispatcher).run()
    results = []
    for case in cases:
        trip = Trip(env, case, dispatcher)
        for step in (trip.dispatch, trip.combine, trip.backward):
            with poison(env, dispatcher):
                step()
        results.append(trip.result())
    return results


def replay_in_any_order(env, cases):
    dispatcher = make_dispatcher(env, cases[0].but(tokens=16))
    graphs = {size: Captured(env, cases[0].but(tokens=size), dispatcher) for size in (1, 2, 8)}
    results = [
        graphs[case.tokens].replay(case)
        if case.tokens in graphs
        else Trip(env, case, dispatcher).run().result()
        for case in cases
    ]
    dispatcher.check()
    return results


def fails_on_second_call(env, owner, name):
    """On one rank, a patch that makes this method run out of memory once."""
    function, calls = getattr(owner, name), itertools.count(1)

    def call(*arguments, **keywords):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("a test has taken it")
        return function(*arguments, **keywords)

    return mock.patch.object(owner, name, call) if env.rank == CULPRIT else contextlib.nullcontext()


ABSENT = 1


def shorten_timeout(dispatcher, seconds):
    """For a Dispatcher that has connected at leisure."""
    connection = dispatcher._connection
    connection.options = dataclasses.replace(connection.options, timeout=seconds)
    connection.requests.clear()


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(") ")[2][0] == "T"


def impatient_trip(env, case, group, seconds):
    """A Trip with a short timeout, after a step and a dispatch that all ranks made at leisure."""
    trip = Trip(env, case, make_dispatcher(env, case, ep_group=group)).run().dispatch()
    trip.dispatcher.check()
    shorten_timeout(trip.dispatcher, seconds)
    env.synchronize()  # an MPS client that dies with work in flight can take the others along
    env.barrier()
    return trip


def too_late(env, case, step):
    patient = fresh_trip(env, case).run()
    group, timeout = patient.dispatcher.group, 0.5 if env.backend == "peer" else 1.5
    trip = Trip(env, case, make_dispatcher(env, case, ep_group=group, timeout=timeout))
    env.synchronize()
    env.barrier()
    if step != "connect":
        trip.forward().dispatcher.check()
    if env.rank == ABSENT:
        env.barrier()  # until the others have given up
    # Static shapes queue all these waits. The first to time out must end the rest.
    steps = [getattr(trip, step, trip.dispatch), *[trip.run] * 60, trip.dispatcher.check]
    error = caught(*steps)
    if env.rank != ABSENT:
        env.barrier()
    later = [caught(trip.dispatch), caught(trip.dispatcher.check), caught(patient.dispatch)]
    env.barrier()
    afresh = Trip(env, case, make_dispatcher(env, case, ep_group=group))
    return error, later, afresh.run().result()
