"""The parts of `make gpu` that measure. Their models need nothing but torch."""
