"""The tables about a GPU."""

from benchmarks.saved import Results, Rows


def codec(results: Results) -> Rows:
    yield ["Tensors of", "Values", "Codec, ms", "Copy, ms", "Codec over copy", "Host syncs"]
    for name, row in results["codec"].items():
        times = (f"{row[key]:.2f}" for key in ("codec_ms", "copy_ms", "codec_over_copy"))
        yield [name, f"{row['values'] / 1e6:.1f} M", *times, str(row["host_syncs"])]


def training(results: Results) -> Rows:
    yield ["Model", "Method", "Backend", "Ratio", "Held-out loss", "Step, ms"]
    for name, row in results["training"].items():
        figures = f"{row['compression_ratio']:.1f}x", f"{row['loss']:.3f}", f"{row['step_ms']:.1f}"
        yield [*name.split("/"), row["backend"], *figures]
