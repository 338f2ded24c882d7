"""Streams of steps, and the stores that keep their state."""
