"""Metrics and health, read from the traces."""
