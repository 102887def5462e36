"""Loads a real daemon with hundreds of replayed devices. docs/reference/load.md has the method and the results.

The target is synthetic (synthetic.py), so every token is known in advance and can be checked. The devices replay hints
(devices.py) over a minimal gRPC client (http2.py). experiments.py has the three kinds of load.
"""
