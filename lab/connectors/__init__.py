"""KV connectors that infersan has no code for."""
