"""Rules about the model's weights."""
