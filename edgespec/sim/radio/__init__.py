"""The simulator's wireless links: channels, cells, Wi-Fi and recorded traces."""
