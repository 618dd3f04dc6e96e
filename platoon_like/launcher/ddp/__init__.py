"""`platoon-like torchrun`."""
