"""Measures draft models of another family than their target's, beside those of the same."""
