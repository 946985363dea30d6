"""From a PyTorch module to what a runtime loads: transform, trace and compile."""
