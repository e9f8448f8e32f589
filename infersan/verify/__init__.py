"""`infersan verify`: compares a live server with its checkpoint, as transformers runs it."""
