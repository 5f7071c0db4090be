"""The engine's operations over HTTP, for Callboard's own clients, workers and followers."""
