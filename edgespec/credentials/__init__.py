"""The TLS certificate of a server, and the tokens that it accepts from devices.

folder.py       the credentials folder, and its tokens
certificate.py  makes and renews a certificate. Only this module needs the `cryptography` package.
chain.py        which certificates a device's pin accepts
serving.py      gives a running server the folder's latest certificate, and renews it in time
addresses.py    where the server can be reached, for `edgespec pair`
"""
