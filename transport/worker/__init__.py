"""A worker in another process than the leader's."""
