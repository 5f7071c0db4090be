"""Actors and their mailboxes, clocks and timers."""
