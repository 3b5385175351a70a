"""The `ep-layers` command and what it is built from."""
