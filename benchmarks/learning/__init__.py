"""The gains from lookup, memory and resting the draft model. docs/reference/learning.md has the results."""
