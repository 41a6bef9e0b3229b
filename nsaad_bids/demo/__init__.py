"""Synthetic heads, for trying the tool and for testing it."""
