"""The engine's operations, and the requests and views that they take and give."""
