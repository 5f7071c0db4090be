"""The operations, as the leader carries them out."""
