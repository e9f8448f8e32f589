"""What the fixes for vLLM and their probes share."""
