"""Rules that compare what was served with another run of the model."""
