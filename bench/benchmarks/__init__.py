"""The benchmarks under `fedward bench`, one module each."""
