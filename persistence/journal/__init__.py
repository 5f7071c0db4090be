"""Group commit: what each batch stores, and when the tables get it."""
