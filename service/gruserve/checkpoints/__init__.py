"""Tells formats by their content, and finds them in folders. Light enough for the server to import."""
