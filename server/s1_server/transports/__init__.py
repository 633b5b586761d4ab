"""The wire, and nothing else: each transport parses a call and hands it to the service."""
