"""What lets many processes open one store: one leads, and the others follow it."""
