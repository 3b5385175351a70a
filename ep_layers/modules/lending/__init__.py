"""Redundant experts: in each call, busy ranks lend experts to idle ones."""
