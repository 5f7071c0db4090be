"""The stored bytes of large values: their names, and how they are checked."""
