"""The PostgreSQL store, which needs the `postgres` extra."""
