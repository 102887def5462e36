"""The network: the protocol's generated code and its codec, addresses, MQTT, and an emulated link."""
