"""Where sessions live: in memory, in a folder, or in Redis."""
