"""The TensorRT back end. NVIDIA's libraries load only in child processes, so they cannot crash or hang the device."""
