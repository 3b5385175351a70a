"""The sender's tables. Nothing here waits for the host.

A rank's n relays are the ranks on its rail, one in each node and itself among them. A token's hop
is the index of one. Tokens are cut into C chunks of U, and S counts the rows sent in all chunks.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ep_layers.transport.all_to_all.indices import find_visits
from ep_layers.transport.header import NONE

Tensor = torch.Tensor


class RailMap:
    """How this rank reaches every other.

    The i-th ranks of all `nodes` form a rail. `node` and `relays` are in rising order, as
    exchanges need, and a rank's place is its index in that order.
    """

    def __init__(self, nodes: list[list[int]], rank: int, device: torch.device) -> None:
        own = next(node for node in nodes if rank in node)
        rail = own.index(rank)
        nodes = sorted(nodes, key=lambda node: node[rail])
        self.node, self.relays = sorted(own), [node[rail] for node in nodes]
        found = {r: (hop, i) for hop, node in enumerate(nodes) for i, r in enumerate(sorted(node))}
        # The last column is that of "no route".
        table = [*(found[r] for r in range(len(found))), (NONE, NONE)]
        self.hops, self.places = torch.tensor(table, device=device).t().contiguous()

    def routes_to_all(self) -> Tensor:
        """Routes that take a row of each relay to its own row on every rank of the node."""
        places = torch.arange(len(self.node)).expand(len(self.relays), -1)
        rows = torch.tensor(self.relays)[:, None].expand_as(places)
        return torch.stack([places, rows, torch.zeros_like(rows)], 1).int().to(self.hops.device)


def chunk_visits(hops: Tensor, num_chunks: int, num_nodes: int) -> Tensor:
    """Whether each token takes each hop: [C·U, K] -> [C, n, U]."""
    visits = find_visits(hops, num_nodes).unflatten(0, (num_chunks, -1))
    return visits.transpose(1, 2).contiguous()


def final_rows(ids: Tensor, reports: Tensor, offsets: Tensor, rank: int) -> Tensor:
    """Each route's row on its expert's rank, from all ranks' reports and offsets [R, E/R]."""
    counts = reports[:, : offsets.numel()]
    starts = F.pad(offsets[:, :-1], (1, 0)).flatten() + counts[:rank].sum(0)
    experts, order = ids.flatten().int().sort(stable=True)
    earlier = counts[rank].cumsum(0) - counts[rank] + (ids == NONE).sum()
    rows = torch.arange(len(order), device=ids.device) + (starts - earlier)[experts]
    return torch.empty_like(order).scatter_(0, order, rows).view_as(ids)


class Sends(NamedTuple):
    tokens: Tensor  # [S] int32, the token in each row sent; -1 in padding
    routes: Tensor  # [S, 3, K]: each route's place in that node or -1, its row, its weight's bits
    slots: Tensor  # [C·U, K], the row of its chunk in which each route travels, or -1
    terms: Tensor  # [C·U, K] int32: each token's distinct slots, and -1


def list_sends(
    visits: Tensor, hops: Tensor, routes: tuple[Tensor, Tensor, Tensor], num_sent: int | None
) -> Sends:
    """`routes` is the places, rows and weights, [C·U, K] each. No `num_sent`: send every slot."""
    num_chunks, num_nodes, chunk_tokens = visits.shape
    if num_sent is None:
        sent = torch.arange(visits.numel(), device=visits.device)
        numbers = (sent % (num_nodes * chunk_tokens)).view_as(visits)
    else:
        sent = torch.nonzero_static(visits.flatten(), size=num_sent)[:, 0]
        numbers = (visits.flatten(1).cumsum(1) - 1).view_as(visits)
    tokens = sent // (num_nodes * chunk_tokens) * chunk_tokens + sent % chunk_tokens
    places, rows, weights = routes
    bits = weights.contiguous().view(torch.int64 if weights.element_size() == 8 else torch.int32)
    table = torch.stack([places.to(bits.dtype), rows.to(bits.dtype), bits], dim=1)[tokens]
    table[:, 0].masked_fill_(hops[tokens] != (sent // chunk_tokens % num_nodes)[:, None], NONE)
    if num_sent is None:
        tokens = torch.where(visits.flatten(), tokens, NONE)

    numbers = numbers.transpose(1, 2).reshape(num_chunks * chunk_tokens, num_nodes)
    slots = torch.where(hops == NONE, NONE, numbers.gather(1, hops.clamp(min=0)))
    terms = slots.int().sort(dim=1).values
    terms[:, 1:].masked_fill_(terms[:, 1:] == terms[:, :-1], NONE)
    return Sends(tokens.int(), table, slots, terms.contiguous())
