"""The device's side of speculative decoding, as state machines with no I/O, clock or model.

Start at proposer.py. The real client (device/driver.py) and the simulator (sim/phone.py) are shells around it.
"""
