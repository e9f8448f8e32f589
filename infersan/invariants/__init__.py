"""The rules and their shadow state. Events in, findings out: no engine, no I/O."""
