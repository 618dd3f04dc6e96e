"""A rank of `platoon-like torchrun`: an unchanged script, under real DDP."""
