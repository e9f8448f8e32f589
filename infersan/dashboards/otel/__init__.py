"""OpenTelemetry export. `config` and `warnings` import none of the SDK."""
