"""The leader's care of large values: writing, reading, moving and sweeping them."""
