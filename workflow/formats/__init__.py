"""Workflows as JSON and YAML."""
