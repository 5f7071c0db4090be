"""Waiting jobs that are only on disk: which ones leave memory, and how they come back in order."""
