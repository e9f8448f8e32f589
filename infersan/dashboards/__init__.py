"""What people and their tools see of a trace: text, the report and alerts."""
