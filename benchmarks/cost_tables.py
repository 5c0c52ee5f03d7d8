"""The tables about what the codec, data loading and the service cost."""

from benchmarks.machine import Results, Rows


def codec(results: Results) -> Rows:
    steps = {
        "sgd_momentum": "SGD with momentum",
        "sgd_momentum_fused": "the same, fused",
        "sgd": "SGD without",
    }
    yield ["", "Codec, ms", *(f"Over {title}" for title in steps.values())]
    for name, row in results.items():
        if name.endswith("workers"):
            yield [
                name,
                f"{row['codec_ms']:.1f}",
                *(f"{row[f'codec_over_{s}']:.2f}" for s in steps),
            ]


def gpu_codec(results: Results) -> Rows:
    yield ["Tensors of", "Values", "Codec, ms", "Copy, ms", "Codec over copy", "Host syncs"]
    for name, row in results["codec"].items():
        times = (f"{row[key]:.2f}" for key in ("codec_ms", "copy_ms", "codec_over_copy"))
        yield [name, f"{row['values'] / 1e6:.1f} M", *times, str(row["host_syncs"])]


def gpu_training(results: Results) -> Rows:
    yield ["Model", "Method", "Backend", "Ratio", "Held-out loss", "Step, ms"]
    for name, row in results["training"].items():
        figures = f"{row['compression_ratio']:.1f}x", f"{row['loss']:.3f}", f"{row['step_ms']:.1f}"
        yield [*name.split("/"), row["backend"], *figures]


def memory(results: Results) -> Rows:
    yield ["Data", "Kept", "At a step's peak"]
    for form in [name for name in results if name != "model_bytes"]:
        yield [form, *(f"{times:.3f}x" for times in results[form].values())]


def loading(results: Results) -> Rows:
    yield ["", "Measured"]
    for augmentation, share in results["share_of_a_step"].items():
        yield [f"Loading's share of a step, with {augmentation}", f"{share:.1%}"]
    for name, sizes in results["resident_mb"].items():
        figures = (f"{mb:,} MB with {int(images):,} images" for images, mb in sizes.items())
        yield [f"A worker's resident memory, {name}", "; ".join(figures)]


def startup(results: Results) -> Rows:
    yield ["Until", "Seconds", "Times `import torch`"]
    for name in ("gsbp serve", "first step", "recovery"):
        seconds, multiple = results["seconds"][name], results["times import torch"][name]
        yield [name, f"{seconds:.1f}", f"{multiple:.1f}"]


def scale(results: Results) -> Rows:
    yield ["Request", "Result"]
    for name, row in results["routes"].items():
        yield [name, f"{row['median_ms']:.0f} ms; the slowest {row['slowest_ms']:.0f} ms"]
    yield [
        "a chart of 100 points",
        f"{'keeps' if results['spike_kept'] else 'loses'} a spike of one record",
    ]
    at_once = "{accepted} accepted, {stored} stored, {distinct} distinct, in {seconds} s"
    yield ["200 submissions at once", at_once.format(**results["submissions"])]
