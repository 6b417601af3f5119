"""CPU kernels in fp32. Each is a Python function that is traced once, and compiled in memory by llvmlite."""
