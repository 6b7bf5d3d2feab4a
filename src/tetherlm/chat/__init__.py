"""Chat templates, turns and tool calls."""
