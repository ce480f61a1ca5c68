"""Target-specific graph rewrites: choice of algorithms and microkernels, layouts, and weight packing."""
