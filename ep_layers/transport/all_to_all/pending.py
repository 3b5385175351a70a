"""The first error that a message transport has not raised yet.

With static shapes only the device learns of a bad id or an overflow. It keeps the first such error
until the host next waits.
"""

import torch

from ep_layers.errors import EPError, RankMismatch
from ep_layers.transport.header import NONE, SAME_ORDER, Header, diagnose, unpack_headers

# The header fields that only the device knows, in the order of `record`'s columns.
# `lay_out` of csrc/forwarding/place.cu writes them too.
_FIELDS: tuple[str, ...] = ("failed_plan", "bad_token", "bad_id", "num_experts", "num_slots")
_FIELDS += ("num_rows", "max_recv_rows")


def explain_failure(headers: list[Header]) -> EPError:
    """The error of an operation that is known to have failed."""
    return diagnose(headers) or RankMismatch(f"the ranks' messages differ in size; {SAME_ORDER}")


class Pending:
    def __init__(self, num_ranks: int, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.fields = torch.zeros(num_ranks, len(_FIELDS), dtype=torch.int64, device=device)
            self._failed_plan = torch.full_like(self.fields, NONE)  # and nothing else is wrong
            # Every rank's header instead, where a kernel has compared those. Otherwise zeros.
            self.headers = torch.zeros(num_ranks, 512, dtype=torch.uint8, device=device)
            self.on_device = torch.zeros((), dtype=torch.bool, device=device)
        self.on_host: EPError | None = None  # later than the device's, if that has one
        self._recorded = self._captured = False

    @property
    def may_be_on_device(self) -> bool:
        return self._recorded or self._captured

    def keep(self, error: EPError) -> None:
        self.on_host = self.on_host or error

    def record(self, failed: torch.Tensor, fields: torch.Tensor | None = None) -> None:
        """`fields` is [R, 7], for every rank. Without them, the call's plan has failed."""
        if self.begin_record():
            fields = self._failed_plan if fields is None else fields
            torch.where(self.on_device, self.fields, fields, out=self.fields)
            self.on_device |= failed

    def begin_record(self) -> bool:
        """Whether the device is to record this call's error, as `record` or a kernel then does."""
        if self.on_host is not None:
            return False
        self._recorded = True
        self._captured |= self.on_device.is_cuda and torch.cuda.is_current_stream_capturing()
        return True

    def take(self) -> EPError | None:
        """It waits for the device, with no deadline, if that may have an error."""
        error = self.on_host
        if self.may_be_on_device and self.on_device:
            headers = unpack_headers(self.headers.cpu().numpy().tobytes())
            if not headers[0].operation:
                rows = self.fields.tolist()
                headers = [Header(**dict(zip(_FIELDS, row, strict=True))) for row in rows]
            error = explain_failure(headers)
            self.drop()
        self.on_host, self._recorded = None, False
        return error

    def found_none(self) -> None:
        """The host has just read `on_device` as False."""
        self._recorded = False

    def drop(self) -> None:
        self.on_device.zero_()
        self.headers.zero_()
        self.on_host, self._recorded = None, False
