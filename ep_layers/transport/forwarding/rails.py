"""How a rank reaches every other: through a relay on its own rail. planning.py has the letters."""

import torch

from ep_layers.transport.header import NONE


class RailMap:
    """The i-th ranks of all `nodes` form a rail.

    `node` and `relays` are in rising order, as exchanges need, and a rank's place is its index in
    that order.
    """

    def __init__(self, nodes: list[list[int]], rank: int, device: torch.device) -> None:
        own = next(node for node in nodes if rank in node)
        rail = own.index(rank)
        nodes = sorted(nodes, key=lambda node: node[rail])
        self.rank, self.num_ranks = rank, len(nodes) * len(own)
        self.node, self.relays = sorted(own), [node[rail] for node in nodes]
        self.own_hop = self.relays.index(rank)
        self.relays_on_device = torch.tensor(self.relays, device=device)
        found = {r: (hop, i) for hop, node in enumerate(nodes) for i, r in enumerate(sorted(node))}
        # The last column is that of "no route".
        table = [*(found[r] for r in range(len(found))), (NONE, NONE)]
        self.hops, self.places = torch.tensor(table, device=device).t().contiguous()

    def routes_to_all(self) -> torch.Tensor:
        """Routes [n, 3, R/n] that take each relay's row to its own on every rank of the node."""
        places = torch.arange(len(self.node)).expand(len(self.relays), -1)
        rows = torch.tensor(self.relays)[:, None].expand_as(places)
        return torch.stack([places, rows, torch.zeros_like(rows)], 1).int().to(self.hops.device)
