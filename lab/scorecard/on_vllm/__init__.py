"""Cases for vLLM on a CPU. Each module has a list named `CASES`."""
