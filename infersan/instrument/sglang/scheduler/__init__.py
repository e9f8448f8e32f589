"""Hooks on SGLang's scheduler, its allocator and its radix cache."""
