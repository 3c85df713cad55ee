"""Logs, metrics and traces for calls and rejected requests."""
