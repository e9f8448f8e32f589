"""Compares a rank with its peers."""
