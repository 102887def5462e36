"""Runs the verifier's and the proposer's batches on a decoder, which is a real model or a recording of one."""
