"""The NPU codegen worker."""
