"""The decisions: each takes a message and the time, records facts, and returns effects."""
