"""Rules about micro-batch stages."""
