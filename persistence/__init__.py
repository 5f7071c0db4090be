"""The journal, its checkpoints and the stores that hold them."""
