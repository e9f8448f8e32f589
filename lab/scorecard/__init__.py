"""Puts defects from the field back into the real engines, and scores infersan on them."""
