"""The parts of `make gpu` that test. They need no pytest, which only rehearses them."""
