"""The roll call, with one rank's request held up while another's run to their end."""

from datetime import timedelta

import torch.distributed as dist

from ep_layers.transport.group.store import Store


class HeldUp:
    """A store that calls `meanwhile` just before it proposes a verdict."""

    def __init__(self, store, meanwhile):
        self._store, self._meanwhile = store, meanwhile

    def __getattr__(self, name):
        return getattr(self._store, name)

    def compare_set(self, key, *values):
        if key.endswith("/verdict"):
            self._meanwhile()
        return self._store.compare_set(key, *values)


def test_a_rank_that_is_just_too_late_does_not_wait_for_keys_that_are_gone():
    shared, rolls = dist.HashStore(), {}
    shared.set_timeout(timedelta(seconds=1))

    def give_up():
        """Rank 0 has found rank 1 missing, and concludes once that one has found everybody."""
        rolls[0] = punctual._conclude(shared, "topic", "", [1], 0)

    punctual, late = Store(shared, 0, 2), Store(HeldUp(shared, give_up), 1, 2)
    shared.set("topic/0", '"punctual"')
    rolls[1] = late.call_roll("topic", "late", 0)
    assert (rolls[0].missing, rolls[1].missing) == ([1], [1])
    assert shared.num_keys() == 1 and shared.check(["ended"])
    late.close()
