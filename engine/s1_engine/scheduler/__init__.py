"""Decides what goes in each step, and keeps the prefix cache. Nothing here imports torch."""
