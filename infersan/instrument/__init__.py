"""Hooks that turn an engine's calls into events. One subpackage an engine."""
