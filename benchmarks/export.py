"""Peak resident memory and logit drift of `export`, with its check. Exits 1 if the memory target is missed."""

import argparse
import json
import math
import sys

from harness import HERE, WORK, glmtune, model, python, records, train

MIB = 2**20
TINY = HERE.parent / "tests" / "stored" / "format-1"
DTYPES, GGUF_TYPES = ["float32", "float16", "bfloat16"], ["f32", "f16", "bf16", "q8_0", "q4_0"]


def export(*source):
    return glmtune("export", *source, "--output", WORK / "export", "--overwrite", "--device", "cpu")


def written_tensors():
    """The number of values and of bytes in each."""
    for path in (WORK / "export").glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__")
        yield from ((math.prod(t["shape"]), t["data_offsets"][1] - t["data_offsets"][0]) for t in header.values())


def gguf_tensors():
    """As `written_tensors`, but with the bytes in float32, from which every type is made."""
    # In a process of its own, since a child's peak starts at this one's size.
    code = "import gguf, sys; print([int(each.n_elements) for each in gguf.GGUFReader(sys.argv[1]).tensors])"
    return [(values, 4 * values) for values in python("-c", code, WORK / "export" / "model.gguf").result]


def measure(name, baseline, types):
    flags = "--max-length 32 --batch-size 2 --max-steps 2 --learning-rate 1e-3" + " --lora-experts" * ("moe" in name)
    train(model(name), records(4, 32), flags)
    for dtype in types:
        is_gguf = dtype in GGUF_TYPES
        chosen = ("--format", "gguf", "--gguf-type") if is_gguf else ("--dtype",)
        run = export("--adapter", WORK / "run" / "final", *chosen, dtype)
        values, sizes = zip(*(gguf_tensors() if is_gguf else written_tensors()), strict=True)
        extra = run.peak_bytes - baseline
        memory = f"{max(sizes) / MIB:.0f} | {extra / MIB:.0f} | {extra / max(sizes):.2f}"
        drift = f"{run.result['logit_drift']:.1e} | {run.result['tolerance']:.1e}"
        print(f"| {name} | {sum(values) / 1e6:.0f}M | {dtype} | {memory} | {drift} | {run.seconds:.0f} |", flush=True)
        yield extra <= 3 * max(sizes) or sum(values) < 300e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["llama", "smollm"], help="the target is for 300M or more")
    parser.add_argument("--types", nargs="+", choices=DTYPES + GGUF_TYPES, default=[*DTYPES, "f32", "q8_0", "q4_0"])
    chosen = parser.parse_args()
    baseline = export("--model", TINY / "model", "--adapter", TINY / "lora" / "final").peak_bytes
    print(f"The baseline, an export of a tiny model, is {baseline / MIB:.0f} MiB.\n")
    columns = ["Model", "Parameters", "Type", "Largest tensor MiB", "Peak over baseline MiB", "Ratio"]
    columns += ["Logit drift", "Tolerance", "Seconds"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    met = [each for name in chosen.models for each in measure(name, baseline, chosen.types)]
    sys.exit(0 if all(met) else f"{met.count(False)} of {len(met)} exports took over three times their largest tensor.")
