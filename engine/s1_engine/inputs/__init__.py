"""From a request to segments: checks, images, prompts and tokens. Runs on worker threads."""
