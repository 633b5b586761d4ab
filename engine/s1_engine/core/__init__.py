"""Requests, answers, settings and errors. Nothing here imports torch."""
