"""Rules about CUDA graphs."""
