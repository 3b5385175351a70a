"""The errors that ep_layers raises."""

from collections.abc import Iterable


class EPError(RuntimeError):
    """The base of every ep_layers error."""


class InvalidInput(EPError, ValueError):
    """A rank passed an argument that cannot be used."""


class CapacityExceeded(EPError):
    """A call needs more tokens, rows or memory than a limit allows."""


class RankMismatch(EPError):
    """Ranks disagree about what they are doing."""


class PeerTimeout(EPError):
    """Ranks did not arrive in time. `ranks` lists them, numbered within the group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
