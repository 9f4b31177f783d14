"""`make gpu-check` learns all that it can about recam from a few minutes on a GPU. See docs/gpu-check.md."""
