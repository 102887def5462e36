"""Trains a head for the wisv rules on questions with numbers for answers, and tests the lossy rules on others."""
