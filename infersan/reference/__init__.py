"""Scores tokens with a checkpoint as transformers runs it, one layer at a time.

It knows no engine. `settings`, `checkpoint` and `verdict` import neither torch nor transformers.
"""
