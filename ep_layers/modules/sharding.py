"""Which experts a rank holds, and how its part of a tensor over all experts is saved and loaded."""

from typing import TYPE_CHECKING, Any, Self

import torch.distributed as dist
from torch import Tensor

from ep_layers.errors import InvalidInput

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def ranks_of(group: "dist.ProcessGroup | None") -> list[int]:
    """The global ranks of a group; none where this process holds every expert."""
    return dist.get_process_group_ranks(group) if group is not None and group.size() > 1 else []


class ExpertSharding:
    """Experts in R equal runs, one for each rank of a group."""

    def __init__(
        self, num_experts: int, group: "dist.ProcessGroup | None", mesh: "DeviceMesh | None" = None
    ) -> None:
        self.num_experts = num_experts
        self.group = group if ranks_of(group) else None
        self.rank = 0 if self.group is None else self.group.rank()
        self.num_ranks = 1 if self.group is None else self.group.size()
        share = num_experts // self.num_ranks
        self.local_experts = range(self.rank * share, (self.rank + 1) * share)
        self._meshes = {} if mesh is None else {mesh.device_type: mesh}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def to_global(self, local: Tensor) -> Tensor:
        """[E/R, ...] as a DTensor [E, ...] on the same memory. It does not communicate."""
        if self.group is None:
            return local
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        kind = next(iter(self._meshes), "cpu") if local.is_meta else local.device.type
        if kind not in self._meshes:
            self._meshes[kind] = DeviceMesh.from_group(self.group, kind)
        return DTensor.from_local(local, self._meshes[kind], [Shard(0)], run_check=False)

    def to_local(self, whole: Tensor, name: str) -> Tensor:
        """This rank's part of a tensor or DTensor [E, ...].

        A DTensor that is split in another way is gathered, so all of its ranks must call.
        """
        if whole.shape[:1] != (self.num_experts,):
            raise InvalidInput(
                f"{name} has shape {list(whole.shape)}, but must cover all {self.num_experts} "
                "experts; load a whole tensor or a DTensor, not one rank's part"
            )
        if hasattr(whole, "device_mesh"):
            dtensor: Any = whole
            if self._is_our_part(dtensor, name):
                return dtensor.to_local()
            whole = dtensor.full_tensor()
        if self.group is None:
            return whole
        # A view would keep all experts alive.
        return whole[self.local_experts.start : self.local_experts.stop].clone()

    def _is_our_part(self, dtensor: Any, name: str) -> bool:
        mesh = dtensor.device_mesh
        place = mesh.get_coordinate()
        if place is None or not dist.is_initialized() or mesh.mesh[tuple(place)] != dist.get_rank():
            raise InvalidInput(
                f"{name} holds only the experts of the rank that saved it, which is not this one; "
                "save and load with torch.distributed.checkpoint"
            )
        return (
            mesh.ndim == 1
            and dtensor.placements[0].is_shard(0)
            and mesh.mesh.tolist() == ranks_of(self.group)
        )
