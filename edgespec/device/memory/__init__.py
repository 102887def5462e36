"""A device's memory: earlier replies and documents that prompt lookup can draft from."""
