"""The HTTP server: authentication, routing, bodies, errors and streams."""
