"""The CUDA back end. All of it runs on either `Driver`: CuPy on a GPU, or the emulator on the host."""
