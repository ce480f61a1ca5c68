"""The GEMM kernel for matmul and direct convolution, and the parts that other kernels share with it."""
