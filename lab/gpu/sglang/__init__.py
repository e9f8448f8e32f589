"""The cases of `scripts/gpu` with SGLang."""
