"""Rules about recurrent state."""
