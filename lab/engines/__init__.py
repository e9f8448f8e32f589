"""Installs, starts and drives real engines."""
