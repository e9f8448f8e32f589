"""Logs violations, and posts them to a receiver."""
