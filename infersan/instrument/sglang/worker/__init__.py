"""Hooks on SGLang's model runner."""
