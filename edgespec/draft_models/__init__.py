"""The runtimes that can run a draft model on a device, one module for each. `loading.py` picks one by name."""
