"""Code shared by all frontends: operator registry, model interface, operands and dynamic ranks."""
