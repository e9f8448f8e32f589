"""Rules about a step's inputs and progress."""
