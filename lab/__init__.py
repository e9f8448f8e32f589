"""Real engines on a CPU, for the tests and the demo. Not part of the wheel; see lab/README.md."""
