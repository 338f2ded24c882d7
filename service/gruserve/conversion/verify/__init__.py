"""Conversion checks what it has written, against independent evaluations and the three laws."""
