"""Hooks on the collectives of SGLang's ranks."""
