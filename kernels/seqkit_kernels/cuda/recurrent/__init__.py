"""A recurrent loop as one kernel: `prepare` its program, find its `layout`, generate its `step`, launch the `loop`."""
