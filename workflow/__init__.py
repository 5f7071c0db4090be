"""Definitions and state machines: every rule of the engine, with no I/O, clock or asyncio."""
