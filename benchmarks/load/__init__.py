"""The daemon under load from replayed devices, with a synthetic target. docs/reference/load.md has the method."""
