"""The simulator's wireless links: a cellular band, Wi-Fi, and replayed Mahimahi traces. Start at network.py."""
