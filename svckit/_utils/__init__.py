"""Array operations, threads, atomic writes and table formatting."""
