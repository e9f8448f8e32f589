"""Fixes for afd-plugin, one module each."""
