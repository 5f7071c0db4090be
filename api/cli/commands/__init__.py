"""The commands and their options. Each loads the engine only once it runs."""
