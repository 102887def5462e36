"""The client, which runs on the device. It is the asyncio shell around the pure state machines in drafting/.

A request goes from the Python API (client.py, sync.py) to remote_engine.py, which gives the reply a connection to a
daemon and a driver (driver.py). The driver runs the draft model through supervisor.py, in a process of its own.
"""
