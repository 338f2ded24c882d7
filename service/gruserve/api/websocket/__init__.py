"""The two WebSockets."""
