"""The rules and the books they keep. Events in, findings out: no engine, no I/O."""
