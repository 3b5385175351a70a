"""What ran, and when: the kernels in a profile, and the transfers that a layer started."""

import contextlib
from unittest import mock

from tests.profiling import profiled_kernels


@contextlib.contextmanager
def transfers_logged(dispatcher, log):
    """Logs "<name" at a transfer's start and "name>" at its wait. Rows go out, and come back."""
    transport = dispatcher._connection.connected()

    def logged(method, name):
        def start(*args):
            log.append(f"<{name}")
            wait = method(*args)
            return lambda: (log.append(f"{name}>"), wait())[1]

        return start

    names = {"dispatch": "out", "redispatch": "out", "combine": "back"}
    methods = {key: logged(getattr(transport, key), name) for key, name in names.items()}
    with mock.patch.multiple(transport, **methods):
        yield


def kernels_of(operation):
    with profiled_kernels(containing="") as seen:
        operation()
    return [(kernel.name, kernel.start, kernel.end) for kernel in seen]
