from fake_gpu_control import fault

if fault("old-bindings"):
    raise ModuleNotFoundError("No module named 'cuda.bindings'")
