"""The simulator's wireless links: a cellular band (cell.py, channel.py), Wi-Fi, and replayed Mahimahi traces."""
