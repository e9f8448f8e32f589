"""Hooks on what the front end makes of the tokens that its engine core sends."""
