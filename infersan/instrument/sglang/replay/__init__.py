"""`model.replay`: records a sample of answers, and runs their tokens again between steps."""
