"""Measures whether one user can slow down another. docs/reference/load.md has the method and the results.

A real daemon (office.py) serves users over gRPC and over HTTP (users.py). While one user streams ordinary replies,
another makes each kind of trouble (troubles.py).
"""
