"""Turns text into Megatron's indexed format, one token for each byte.

Train on it with `--data-path PREFIX --tokenizer-type NullTokenizer --vocab-size 257`.
"""

import argparse
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

END_OF_DOCUMENT = 256


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path, help="writes PREFIX.bin and PREFIX.idx")
    parser.add_argument(
        "files",
        type=Path,
        nargs="*",
        help="one document each; default: the language reference that comes with Python",
    )
    args = parser.parse_args()
    if missing := [str(path) for path in args.files if not path.is_file()]:
        parser.error(f"these are not files: {', '.join(missing)}")
    # The index is written last, so tokens without one are what a killed run left.
    inputs = {path.resolve() for path in args.files}
    if Path(f"{args.prefix}.idx").exists() or Path(f"{args.prefix}.bin").resolve() in inputs:
        parser.error(f"{args.prefix} holds data already; name another prefix, or remove its files")

    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = map(Path.read_bytes, args.files) if args.files else map(str.encode, topics.values())
    args.prefix.parent.mkdir(parents=True, exist_ok=True)
    builder = IndexedDatasetBuilder(f"{args.prefix}.bin", dtype=np.uint16)
    for text in documents:
        tokens = np.append(np.frombuffer(text, np.uint8), np.uint16(END_OF_DOCUMENT))
        builder.add_document(tokens, [len(tokens)])
    builder.finalize(f"{args.prefix}.idx")
    print(f"{args.prefix}: {sum(builder.sequence_lengths):,} tokens")


if __name__ == "__main__":
    main()
