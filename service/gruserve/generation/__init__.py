"""Feeds a model its own output."""
