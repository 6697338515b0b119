"""The MQTT protocol between devices and their host."""
