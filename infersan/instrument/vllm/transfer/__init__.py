"""Hooks on vLLM's KV connectors."""
