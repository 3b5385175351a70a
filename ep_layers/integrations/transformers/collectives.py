"""What loading, saving and generating need of the ranks, on any backend."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from ep_layers.errors import EPError, InvalidInput
from ep_layers.modules.sharding import experts_of, is_dtensor, ranks_of


def groups_of(model: nn.Module) -> list[dist.ProcessGroup]:
    """The groups that a forward pass uses. What passes through each in turn reaches all ranks."""
    groups = [experts.sharding.group for experts in experts_of(model)]
    parameters: Iterable[Any] = model.parameters()
    if meshes := [parameter.device_mesh for parameter in parameters if is_dtensor(parameter)]:
        groups += max(meshes, key=lambda mesh: mesh.size()).get_all_groups()
    distinct: dict[tuple[int, ...], dist.ProcessGroup] = {}
    for group in groups:
        if group is not None and group.size() > 1:
            distinct.setdefault(tuple(ranks_of(group)), group)
    return list(distinct.values())


@contextmanager
def together(groups: Iterable[dist.ProcessGroup]) -> Iterator[None]:
    """All ranks leave the block together. If one raises in it, so do the others."""
    failure = report = None
    try:
        yield
    except Exception as error:
        failure = error
    for group in groups:
        if failure is not None and report is None:
            text = str(failure) if isinstance(failure, EPError) else repr(failure)
            report = isinstance(failure, InvalidInput), f"on rank {dist.get_rank()}, {text}"
        reports = [report] * group.size()
        dist.all_gather_object(reports, report, group)
        report = next(filter(None, reports), None)
    if failure is not None:
        raise failure
    if report is not None:
        raise (InvalidInput if report[0] else EPError)(report[1])
