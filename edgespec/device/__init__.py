"""The client: connections, the draft model's process and the Python API, around the state machines in drafting/."""
