"""Hooks on vLLM's scheduler, its block pool and its requests."""
