"""Code generation from an execution plan: the loop IR emitter, the kernel generators and the driver."""
