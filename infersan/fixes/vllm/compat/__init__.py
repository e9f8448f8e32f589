"""What only the V1 model runner needs. vLLM 0.34 removed that runner."""
