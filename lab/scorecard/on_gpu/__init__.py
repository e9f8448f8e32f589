"""Cases for vLLM on a GPU. Each module has a list named `CASES`."""
