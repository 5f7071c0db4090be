"""Callboard's benchmark. bench/README.md describes it."""
