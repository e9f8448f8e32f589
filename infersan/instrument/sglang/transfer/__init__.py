"""Hooks on SGLang's disaggregation and HiCache."""
