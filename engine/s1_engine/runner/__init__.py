"""From segments to launches: planning, packing and static buffers. Runs on the engine thread."""
