"""`gsbp`: its sampler, its codec and its update rule. docs/algorithm.md has the formulas."""
