"""A task: its signature, its version, and how its parameters are filled."""
