"""Compares the simulator with a live daemon. Start at comparison.py."""
