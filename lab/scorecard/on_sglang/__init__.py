"""Cases for SGLang on a CPU. Each module has a list named `CASES`."""
