"""Rules about KV transfers."""
