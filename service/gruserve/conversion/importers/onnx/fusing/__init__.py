"""Turns loops over a cell, and unrolled frames, into fused nodes. It runs graphs, and so belongs in the sandbox."""
