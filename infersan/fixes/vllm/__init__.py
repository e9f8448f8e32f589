"""Fixes for vLLM, one module each."""
