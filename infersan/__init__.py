"""A sanitizer for LLM serving. Importing this package has no effect; see `plugin`."""

__version__ = "0.1.0"
