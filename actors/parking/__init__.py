"""Runs that wait outside memory: bringing them back, their timers, and orders to child runs."""
