"""Hooks on the collectives of vLLM's ranks."""
