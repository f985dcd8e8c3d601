"""hotloop beside JAX and torch. Run `python -m benchmarks` from the top of the repository."""
