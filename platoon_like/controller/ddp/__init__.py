"""The controller of `platoon-like torchrun`. It owns the center and reports; the ranks decide."""
