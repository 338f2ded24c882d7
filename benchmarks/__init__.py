"""Measures gruserve against the servers that users would pick instead. See docs/benchmarks.md."""
