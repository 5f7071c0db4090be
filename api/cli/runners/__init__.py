"""What the long-running commands do."""
