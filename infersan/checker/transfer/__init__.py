"""Follows a scheduler's KV transfers."""
