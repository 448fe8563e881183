"""The experiments behind docs/benchmarks.md. `python -m benchmarks --help` lists them."""
