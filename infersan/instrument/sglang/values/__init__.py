"""Hooks for the rules on values: what is fed, what is sampled, and the bytes at rest."""
