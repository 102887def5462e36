"""Runs the verifier's and the proposer's batches on a transformer, or on a recording of one.

`decoder.py` defines the forward pass and KV cache that a runtime must offer, and `llamacpp/` implements them for GGUF
files. `target.py` turns any decoder into a target model, and `drafter.py` turns one into a draft model.
"""
