"""The worker's code that imports PyTorch. It is loaded only if the script has imported that."""
