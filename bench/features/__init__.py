"""Every feature through every interface, on both stores, against Callboard's own order rate."""
