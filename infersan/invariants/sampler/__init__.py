"""Rules on what is sampled."""
