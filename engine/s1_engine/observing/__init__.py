"""Telemetry: who wants which records, taking them from steps, and handing them out."""
