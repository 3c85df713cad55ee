"""Validators, serializers and JSON Schemas that are derived from pydantic's core schemas."""
