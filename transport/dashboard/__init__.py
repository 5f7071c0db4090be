"""The dashboard: static files, which call the public API with the token of whoever opens them."""
