"""What `callboard demo` runs."""
