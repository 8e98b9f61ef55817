"""How fast `MindDataset` reads a shuffled epoch, and how much memory that adds.

python benchmarks/mind_dataset.py write FILE --rows 100000 --kind tokens
python benchmarks/mind_dataset.py read FILE
python benchmarks/mind_dataset.py read FILE --library mindspore  # where that is installed
"""

import argparse
import importlib
import resource
import time
from pathlib import Path

import numpy as np

# By kind of row, each column's type and length.
KINDS = {
    "tokens": {"input_ids": ("int32", 1025)},
    "bert": {
        **dict.fromkeys(["input_ids", "input_mask", "segment_ids"], ("int64", 128)),
        **dict.fromkeys(["masked_lm_positions", "masked_lm_ids"], ("int64", 20)),
        "masked_lm_weights": ("float32", 20),
        "next_sentence_labels": ("int64", 1),
    },
    "clicks": {"ids": ("int32", 39000), "values": ("float32", 39000), "label": ("float32", 1000)},
    "images": {"image": ("bytes", 50000)},
}


def write(library: str, path: str, kind: str, rows: int) -> None:
    rng, columns = np.random.default_rng(0), KINDS[kind]

    def value(dtype: str, length: int) -> bytes | np.ndarray:
        if dtype == "bytes":
            return rng.bytes(length)
        return rng.integers(30000, size=length).astype(dtype)

    writer = importlib.import_module(f"{library}.mindrecord").FileWriter(path, overwrite=True)
    shaped = {"shape": [-1]} if kind != "images" else {}
    writer.add_schema({name: {"type": dtype, **shaped} for name, (dtype, _) in columns.items()})
    for start in range(0, rows, 256):
        count = min(256, rows - start)
        writer.write_raw_data([{n: value(*c) for n, c in columns.items()} for _ in range(count)])
    writer.commit()


def processor_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.


def read(library: str, path: str, workers: int | None) -> None:
    source = importlib.import_module(f"{library}.dataset").MindDataset
    memory, work, start = peak_mib(), processor_seconds(), time.perf_counter()
    data = source(path, num_parallel_workers=workers)
    rows = sum(1 for _ in data.create_tuple_iterator(num_epochs=1, output_numpy=True))
    seconds, work = time.perf_counter() - start, processor_seconds() - work
    print(
        f"{library}: {rows} rows of {Path(path).stat().st_size / 2**20:.0f} MiB, "
        f"{rows / seconds:.0f} a second, {rows / work:.0f} a second of processor time, "
        f"and {peak_mib() - memory:.0f} MiB more at the peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["write", "read"])
    parser.add_argument("file")
    parser.add_argument("--library", choices=["mstorch", "mindspore"], default="mstorch")
    parser.add_argument("--kind", choices=KINDS, default="tokens")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--workers", type=int, help="num_parallel_workers")
    args = parser.parse_args()
    if args.action == "write":
        write(args.library, args.file, args.kind, args.rows)
    else:
        read(args.library, args.file, args.workers)


if __name__ == "__main__":
    main()
