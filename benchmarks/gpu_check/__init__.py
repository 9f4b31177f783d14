"""`make gpu-check`: all that is worth learning from a few minutes on a GPU. See docs/gpu-check.md."""
