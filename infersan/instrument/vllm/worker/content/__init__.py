"""Checksums of the cache's blocks, for `kv.content`."""
