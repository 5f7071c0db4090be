"""Stores and loads large values, for workers, callers and the leader's rules."""
