"""Checks that read device memory. They know torch, but no engine."""
