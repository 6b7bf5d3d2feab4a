"""One file or folder a command. Only these see whole settings; they hand down small typed values."""
