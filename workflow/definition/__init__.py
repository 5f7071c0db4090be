"""Declaring a workflow, checking it, and compiling it to a `Definition`."""
