"""Real SGLang on a CPU; see lab/README.md."""
