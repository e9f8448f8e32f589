"""Fixes for SGLang, one module each."""
