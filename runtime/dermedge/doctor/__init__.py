"""`dermedge doctor`: what is wrong with this device, and how to fix it."""
