"""The REST routes, which QueueFlow's SDKs speak."""
