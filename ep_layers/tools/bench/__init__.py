"""`ep-layers bench`: check an operation, then time it beside its floor and its rivals."""
