"""The target-specific code: CPU features, targets, microkernels and the cost model."""
