"""The server's side of speculative decoding, as a state machine with no I/O, clock or model. Start at verifier.py."""
