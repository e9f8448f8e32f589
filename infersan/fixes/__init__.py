"""Corrections for known defects of engines. See `installation`."""
