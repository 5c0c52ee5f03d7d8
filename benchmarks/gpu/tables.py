"""The tables about a GPU."""

from benchmarks.saved import Results, Rows

# By a pair of figures: its heading, and its digits after the point.
_PAIRS = {
    "step_ms": ("Step, ms", 0),
    "host_ms": ("`step()` on the host, ms", 1),
    "gpu_ms": ("On the GPU, ms", 1),
    "kernels": ("Kernels", 0),
    "peak_gib": ("Peak, GiB", 1),
}


def cost(results: Results) -> Rows:
    headings = (heading for heading, _ in _PAIRS.values())
    yield ["Model", "Weights", "Replicas", *headings, "`global_weights()`, ms"]
    for name, row in results.items():
        pairs = (
            ", ".join(f"{figure:.{digits}f}" for figure in row[key])
            for key, (_, digits) in _PAIRS.items()
        )
        yield [*name.split("/"), *pairs, f"{row['global_weights_ms']:,.0f}"]


def accuracy(results: Results) -> Rows:
    yield ["Method", "Replicas", "Ratio", "Test accuracy", "Test loss"]
    for method, row in results.items():
        scores = f"{row['accuracy']:.1%}", f"{row['loss']:.3f}"
        yield [f"`{method}`", str(row["replicas"]), f"{row['ratio']:g}x", *scores]
