"""The checks of `edgespec doctor`: this machine, a device's servers and draft model, and a trial of drafting."""
