"""The TLS certificate of a server, and the tokens that it accepts from devices."""
