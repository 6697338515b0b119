"""Buttons at the device: a serial handpiece, a foot pedal and a camera's snapshot button."""
