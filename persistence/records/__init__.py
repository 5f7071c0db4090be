"""Jobs and runs as rows, and reading them back."""
