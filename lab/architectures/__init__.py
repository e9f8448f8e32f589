"""Serves a tiny random model of each architecture with vLLM, and judges it with the reference."""
