"""The device's side of speculative decoding, as state machines with no I/O, clock or model. Start at proposer.py."""
