"""ExecuTorch's `.pte` files: reading and cutting them, and running what they leave on the CPU."""
