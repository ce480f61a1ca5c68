"""The search for the pass or kernel that changes a model's outputs, with the NumPy interpreter as the oracle."""
