from fake_cudart import *  # noqa: F403
