"""Training and evaluation for the lossy verification rules, after WISV. docs/reference/lossy.md has the method.

A *mismatch* is a draft token that differs from the target model's pick. The *head* is a linear classifier that predicts
whether accepting a mismatch would change the reply's final answer. This package trains a head on questions whose
answers are numbers, and compares the rules on other questions. The rules themselves are in `edgespec.verifier.lossy`.
"""
