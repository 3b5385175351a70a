"""What `redundant_experts` may be. The tools use it without importing PyTorch."""

from ep_layers.errors import InvalidInput

MAX_SLOTS = 4096  # of all ranks together, as in csrc/lending/lending.h
MAX_EXPERTS = 8192  # one block of the planning kernel holds all their counts


def check_redundant_experts(value: int, num_experts: int, num_ranks: int) -> int:
    """The number of slots on each rank."""
    from ep_layers.validation import check_size

    return require_slots_fit(check_size("redundant_experts", value, 0), num_experts, num_ranks)


def require_slots_fit(num_slots: int, num_experts: int, num_ranks: int) -> int:
    if num_slots * num_ranks > MAX_SLOTS:
        raise InvalidInput(
            f"redundant_experts is {num_slots}, but a group may have {MAX_SLOTS} slots in all; "
            f"with {num_ranks} ranks, lower it to {MAX_SLOTS // num_ranks}"
        )
    if num_slots and num_experts > MAX_EXPERTS:
        raise InvalidInput(
            f"num_experts is {num_experts}, but with redundant_experts the limit is {MAX_EXPERTS}; "
            "leave redundant_experts out"
        )
    return num_slots
