"""Per process: events go to the rules and the trace, findings to the response."""
