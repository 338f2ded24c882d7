"""Watches folders, converts what it finds, keeps the bundles, and loads their versions."""
