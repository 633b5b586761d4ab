"""Tokenizes prompts and decodes images. Any thread may call these."""
