"""Feed glmtune's parsers seeded mutations of good input. Each must give a result or an `InputError`, and soon.

    python tests/fuzz.py --seconds 120 [--seed 0] [TARGET ...]

A finding is printed with the seed that repeats it: `--seed SEED --runs 1 TARGET`. The suite runs a few of each.
"""

import argparse
import gzip
import io
import json
import logging
import random
import re
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from contextlib import redirect_stdout, suppress
from decimal import Decimal
from functools import cache
from pathlib import Path

import numpy as np

from glmtune import InputError
from glmtune.cli import parser as cli_parser
from glmtune.cli.compat.translate import command_line, translate
from glmtune.cli.parser import parse
from glmtune.core.config.command_options import command_options
from glmtune.core.config.engine_files import read_accelerate_file, read_deepspeed_file
from glmtune.core.config.options import COMMANDS, flag
from glmtune.core.config.resolve import DISPLAY_KEYS, resolve
from glmtune.core.system.sizes import parse_size
from glmtune.data.formats.xlsx.number_formats import NotReproducible, shown_number, shown_text
from glmtune.data.pretraining.indexed import IndexedDataset, Writer

from support.data.reading import Reader

CASES = Path(__file__).parent / "cases"
SECONDS_OF_A_HANG = 10
WORDS = [
    *("", " ", "0", "-1", "1", "2", "0.5", "1e999", "-1e999", "1e-999", "nan", "inf", "9" * 30, "9" * 400, "9" * 5000),
    *("true", "false", "null", "auto", "none", "[]", "{}", "[[]]", "[1, 2]", "1,2", "a/b", ".", "~x", "²", "你", "\0"),
    *("\x1b[2J", "\u202e", "\ufeff", "\\ud800", "\n", "\r", "\t", '"', "'", ",", ";", ":", "%", "[" * 2000, "x" * 5000),
]
YAML_WORDS = [
    *("&a ", "*a", "&a [*a]", "<<: ", "? ", "- ", "|", "---", "2024-13-45", "1:2:3", "0x", "0o9", ".inf", ".nan", "="),
    *(f"!!{tag} " for tag in ("int", "float", "bool", "timestamp", "binary", "set", "omap", "pairs", "map", "str")),
]
FORMAT_WORDS = [
    *'0#?.,%;/@ -\\"_*[]()Ee',
    *("General", "E+", "yyyy", "mm", "mmm", "d", "dddd", "h", "ss", "[h]", "AM/PM", "[Red]", "[<5]", "[$€-407]", "16"),
]
VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1.5,
    10**400,
    float("inf"),
    "",
    "x",
    "auto",
    "\0",
    "\ud800",
    "[",
    [],
    {},
    [[]],
    [{}],
]


def mutated(rng, data, words=WORDS):
    """Mutate bytes with a few flips, cuts, repeats and word swaps."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 3, 8))):
        at, other = rng.randint(0, len(data)), rng.randint(0, len(data))
        end, word = at + rng.choice((1, 1, 2, 8, 40)), rng.choice(words).encode()
        match rng.randrange(8):
            case 0:
                data[at : at + 1] = bytes([rng.choice((0, 127, 128, 255, rng.randrange(256)))])
            case 1:
                del data[at : end if rng.random() < 0.8 else None]
            case 2:
                data[at:at] = data[at:end] * rng.choice((1, 3, 300))
            case 3:
                data[at:end] = data[other : other + end - at]
            case 4:
                data[at:at] = word
            case _:
                if found := re.compile(rb'(?<=[">, ])[\w.]+').search(bytes(data), at):
                    data[found.start() : found.end()] = word
    return bytes(data)


def reshaped(rng, value):
    """Replace parts of a JSON value by other types, or by JSON text."""
    if rng.random() < 0.06:
        return rng.choice([*VALUES, json.dumps(value), [value], {"content": value}])
    if isinstance(value, dict):
        return {key: reshaped(rng, inner) for key, inner in value.items() if rng.random() > 0.03}
    return [reshaped(rng, inner) for inner in value] if isinstance(value, list) else value


@cache
def records():
    lines = [line for path in sorted(CASES.glob("*.jsonl")) for line in path.read_text(encoding="utf-8").splitlines()]
    return [{"prompt": "问", "response": "b", "history": [["c", "d"]]}, {"text": "a"}, *map(json.loads, lines)]


def read(rng, folder, content, name):
    options = rng.choice([{}, {}, {}, {"task": "pretrain"}, {"prompt_column": "prompt", "response_column": "response"}])
    Reader(folder)(content, name, skip_bad_records=True, **options)


def as_saved(rng, text):
    encoding = rng.choice(("utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "gb18030"))
    content = text.encode(encoding, "replace")
    content = mutated(rng, content) if rng.random() < 0.6 else content
    return rng.choice((content, mutated(rng, gzip.compress(content, mtime=0)))) if rng.random() < 0.1 else content


def fuzz_json(rng, folder):
    first = rng.choice(records())
    chosen = [first, reshaped(rng, first), reshaped(rng, first)][rng.randrange(2) :]
    text = rng.choice((json.dumps(chosen), json.dumps(chosen, indent=1), *["\n".join(map(json.dumps, chosen))] * 2))
    read(rng, folder, as_saved(rng, text), rng.choice(("d.json", "d.jsonl", "d.txt")))


def fuzz_csv(rng, folder):
    record = rng.choice([each for each in records() if isinstance(each, dict)])
    write = rng.choice((json.dumps, repr))
    rows = [record, *([reshaped(rng, value) for value in record.values()] for _ in range(2))]
    cells = [[(cell if isinstance(cell, str) else write(cell)).replace('"', '""') for cell in row] for row in rows]
    separator = rng.choice(",;\t|")
    text = "".join(separator.join(f'"{cell}"' for cell in row) + "\r\n" for row in cells)
    read(rng, folder, as_saved(rng, text), rng.choice(("d.csv", "d.tsv", "d.txt", "d.md")))


def fuzz_xlsx(rng, folder):
    path = CASES / "files" / rng.choice(("nums.xlsx", "nums.xlsx", "merged.xlsx", "formula.xlsx"))
    packed = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(packed, "w") as archive:
        target = rng.choice(("sheet1.xml", "sheet1.xml", "sheet1.xml", "styles.xml", "workbook.xml", ".rels"))
        words = [*WORDS, "s", "d", "b", "e", "str", "XFD1", "A1:XFD1048576", "2024-01-02T03:04:05", "PT9H", "_xD800_"]
        for name in source.namelist():
            content = source.read(name)
            archive.writestr(name, mutated(rng, content, words) if name.endswith(target) else content)
    read(rng, folder, mutated(rng, path.read_bytes()) if rng.random() < 0.2 else packed.getvalue(), "d.xlsx")


def fuzz_formats(rng, folder):
    form = "".join(rng.choices(FORMAT_WORDS, k=rng.choice((1, 3, 6, 12, 200))))
    value = rng.choice((0, 1, -1, 45000)) * rng.random() * 10.0 ** rng.choice((0, 0, 3, -7, 15, 300, -300))
    with suppress(NotReproducible):
        shown_number(Decimal(f"{value:.15g}"), form, rng.random() < 0.2)
        shown_text("a", form)


def fuzz_parquet(rng, folder):
    import pyarrow.parquet

    file = io.BytesIO()
    table = pyarrow.parquet.read_table(CASES / "parquet_nulls.parquet", use_threads=False)
    if rng.random() < 0.5:
        pyarrow.parquet.write_table(table, file, compression="none")
    else:
        with pyarrow.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table)
    content = bytearray(file.getvalue())
    for _ in range(rng.randint(1, 3)):
        content[rng.randrange(len(content))] = rng.choice((0, 1, 127, 255, rng.randrange(256)))
    read(rng, folder, bytes(content), "d.parquet")


def fuzz_yaml(rng, folder):
    kind = COMMANDS[rng.choice(list(COMMANDS))]
    names = rng.sample(list(COMMANDS["train"].model_fields | kind.model_fields), rng.randint(0, 3))
    words = [*WORDS, *YAML_WORDS]
    values = {"model": "m", "data": "[d.json]", "output": str(folder / "run")}
    values |= {name: rng.choice(("", "", rng.choice(YAML_WORDS))) + rng.choice(words) for name in names}
    content = "".join(f"{name}: {value}\n" for name, value in values.items()).encode()
    (folder / "c.yaml").write_bytes(mutated(rng, content, words) if rng.random() < 0.4 else content)
    command_options(kind, str(folder / "c.yaml"), {})


def fuzz_idx(rng, folder):
    with (folder / "c.bin").open("wb") as tokens:
        writer = Writer(tokens, rng.choice((100, 100_000)))
        writer.add(np.arange(12), [3, 4, 5])
    writer.write_index(folder / "c.idx")
    content = bytearray((folder / "c.idx").read_bytes())
    for _ in range(rng.choice((0, 1, 1, 1, 2, 3))):
        content[rng.randrange(9, len(content))] = rng.choice((0, 1, 2, 6, 7, 127, 128, 255, rng.randrange(256)))
    (folder / "c.idx").write_bytes(mutated(rng, content) if rng.random() < 0.3 else content)
    indexed = IndexedDataset.open(str(folder / "c"))
    for sequence in range(len(indexed.lengths)):
        assert len(indexed.read(sequence)) == indexed.lengths[sequence]


def fuzz_sizes(rng, folder):
    text = mutated(rng, rng.choice((b"24GiB", b"1.5 g", b".5TB", b"2000000"))).decode(errors="replace")
    with suppress(ValueError):  # Pydantic turns it into the option's error.
        assert parse_size(text) > 0


@cache
def foreign_flags():
    """Collect the translators' quoted words, so that new flags are fuzzed too."""
    from glmtune.cli import compat

    paths = sorted(Path(compat.__file__).parent.glob("*_scripts.py"))
    quoted = " ".join(text for path in paths for text in re.findall(r'"([a-z_\d ]+)"', path.read_text("utf-8")))
    return sorted(set(quoted.split()))


COMMAND_LINES = [
    "train --model_name_or_path m --train_file d --output_dir o --do_train --max_steps 9 --max_source_length 9",
    "train --model_name_or_path m --train_file d --test_file d --output_dir o --do_train --do_predict --pre_seq_len 8",
    "train --load-pretrained m --task customization --data-dir d --save o --finetune --epochs 1 --batch-size 2",
    "train --dataset_path d --chatglm_path m --output_dir o --lora_rank 8 --max_steps 9",
    *(f"{command} --model m --data d --output o" for command in ("train", "plan", "prepare")),
    *(f"{command} --model m --data d" for command in ("eval", "inspect")),
    *("chat --model m", "serve --model m", "export --model m --output o"),
]


def fuzz_flags(rng, folder):
    arguments = rng.choice(COMMAND_LINES).split()
    is_foreign = arguments[1] != "--model"
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        name = rng.choice(
            foreign_flags() if is_foreign and rng.random() < 0.8 else [*COMMANDS[arguments[0]].model_fields]
        )
        arguments += [
            flag(name),
            *rng.choices(rng.choice((WORDS, ("1", "2", "0", "0.5", "true"))), k=rng.choice((0, 1, 1, 1, 1, 2))),
        ]
    arguments = [argument.replace("\0", "") for argument in arguments]  # No command line can hold one.
    if translation := translate(arguments):
        for command, given in translation.commands:
            command_line(command, given)
            resolve(COMMANDS[command], None, given)
        return
    with suppress(SystemExit), redirect_stdout(io.StringIO()):  # As after --help.
        call = parse(arguments)
        given = {name: value for name, value in call.given.items() if name not in DISPLAY_KEYS}
        command_options(COMMANDS[call.command], call.config, given)


DEEPSPEED = {
    **{"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2},
    **{"gradient_clipping": 1.0, "fp16": {"enabled": True}, "bf16": {"enabled": "auto"}},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.95], "eps": 1e-8}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 5, "total_num_steps": 9, "warmup_min_lr": 0}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 5e8},
}
ACCELERATE = {
    **{"distributed_type": "DEEPSPEED", "num_processes": 2, "num_machines": 1, "mixed_precision": "bf16"},
    **{"gpu_ids": "0,1", "use_cpu": False, "fsdp_config": {"fsdp_offload_params": True}},
    "deepspeed_config": {"zero_stage": 2, "gradient_clipping": 1.0, "deepspeed_config_file": "settings"},
}


def fuzz_settings(rng, folder):
    is_deepspeed, path = rng.random() < 0.5, folder / "settings"
    content = json.dumps(reshaped(rng, DEEPSPEED if is_deepspeed else ACCELERATE)).encode()
    path.write_bytes(mutated(rng, content) if rng.random() < 0.4 else content)
    if is_deepspeed:
        read_deepspeed_file(path, "--deepspeed").batch_size(2)
    else:
        read_accelerate_file(path)


TARGETS = {name.removeprefix("fuzz_"): value for name, value in globals().items() if name.startswith("fuzz_")}


def run_once(target, seed, folder):
    """Run one mutation, and return whether it was accepted."""
    try:
        TARGETS[target](random.Random(seed), folder)
    except InputError:
        return False
    return True


class Hang(BaseException):
    pass


def _hang(*_):
    raise Hang


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(TARGETS), metavar="|".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=120, help="for each target")
    parser.add_argument("--runs", type=int, default=10**9, help="at most, for each target")
    parser.add_argument("--seed", type=int, default=0, help="of the first run")
    options = parser.parse_args()
    logging.getLogger("glmtune").addHandler(logging.NullHandler())
    cli_parser._build = cache(cli_parser._build)  # Building it would take most of the time.
    signal.signal(signal.SIGALRM, _hang)
    findings = set()
    for target in options.targets:
        start, runs, accepted, slowest = time.monotonic(), 0, 0, 0.0
        with tempfile.TemporaryDirectory() as folder:
            while runs < options.runs and (began := time.monotonic()) - start < options.seconds:
                signal.alarm(SECONDS_OF_A_HANG)
                try:
                    accepted += run_once(target, options.seed + runs, Path(folder))
                except (Exception, Hang) as error:
                    ours = [frame for frame in traceback.extract_tb(error.__traceback__) if "glmtune" in frame.filename]
                    place = f"{ours[-1].filename}:{ours[-1].lineno}" if ours else "the fuzzer"
                    if (place, type(error)) not in findings:
                        findings.add((place, type(error)))
                        print(f"{target}, seed {options.seed + runs}: {error!r:.150} at {place}", flush=True)
                signal.alarm(0)
                runs, slowest = runs + 1, max(slowest, time.monotonic() - began)
        seconds = time.monotonic() - start
        print(f"{target}: {runs:,} runs in {seconds:.0f} s, {accepted:,} accepted, slowest {slowest:.1f} s", flush=True)
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
