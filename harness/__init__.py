"""What tests and benchmarks share: ranks, local runs, a real service, and hosts in namespaces."""
