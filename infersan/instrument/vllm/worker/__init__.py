"""Hooks on vLLM's workers and model runners."""
