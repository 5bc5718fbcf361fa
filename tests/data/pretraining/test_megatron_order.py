"""Megatron's file format and sample order, against outputs of megatron-core."""

import hashlib
import json

import numpy as np
import pytest

import glmtune
from glmtune.core.config.options.data import split_shares
from glmtune.data.pretraining import megatron_order
from glmtune.data.pretraining.corpus import Corpus
from glmtune.data.pretraining.datasets import split_parts
from glmtune.data.pretraining.indexed import IndexedDataset, Writer
from glmtune.data.pretraining.megatron_order import MegatronBlend, MegatronStream
from glmtune.data.pretraining.streams import Documents

from support import tiny

SPLITS = {"train": "train", "valid": "val", "test": "test"}


@pytest.fixture(scope="module")
def folder(shared):
    return shared / "reference" / "megatron"


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return tiny.write_causal(tmp_path_factory.mktemp("wide"), "llama", vocab_size=151552, hidden_size=4)


def sequences_of(folder, name, case, split):
    indexed = IndexedDataset.open(str(folder / name))
    part = split_parts(Corpus(indexed, "", []), split_shares(case["split"] or "1")).get(SPLITS[split])
    return part and Documents(indexed, part.sequences, by_sequence=True)


def samples_of(rows):
    return [[*row["input_ids"], row["target_ids"][-1]] for row in rows]


def test_files_read_exactly_and_are_written_with_the_same_bytes(folder, expected, tmp_path):
    for name, stored in expected["datasets"].items():
        indexed = IndexedDataset.open(str(folder / name))
        assert (indexed.dtype.name, indexed.boundaries.tolist()) == (stored["dtype"], stored["document_indices"])
        sequences = [sequence for document in stored["documents"] for sequence in document]
        assert [indexed.read(at).tolist() for at in range(len(indexed.lengths))] == sequences
        with (tmp_path / "ours.bin").open("wb") as file:
            writer = Writer(file, stored["vocab_size"])
            for document in stored["documents"]:
                ids = np.array([token for sequence in document for token in sequence])
                writer.add(ids, list(map(len, document)), one_document=True)
        writer.write_index(tmp_path / "ours.idx")
        for suffix in ("bin", "idx"):
            assert hashlib.sha256((tmp_path / f"ours.{suffix}").read_bytes()).hexdigest() == stored[f"sha256_{suffix}"]


def test_prepare_copies_a_corpus_exactly(wide, folder, tmp_path):
    glmtune.prepare(model=wide, data=folder / "sentences_int32", output=tmp_path / "copy")
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"copy{suffix}").read_bytes() == (folder / f"sentences_int32{suffix}").read_bytes()


@pytest.mark.parametrize("block", [3, 1024])
def test_every_split_of_every_case(folder, expected, block, monkeypatch):
    monkeypatch.setattr(megatron_order, "_BLOCK_ENTRIES", block)
    monkeypatch.setattr(megatron_order, "_BLOCKS_AT_ONCE", 2)
    for case in expected["cases"]:
        for split, stored in case["splits"].items():
            sequences = sequences_of(folder, case["dataset"], case, split)
            assert (sequences is None) == (stored is None)
            if stored is None or (case["name"], split) == ("partial_validation_sample", "valid"):
                continue  # Evaluation keeps a partial sample too, but in the stored order.
            stream = MegatronStream(sequences, case["seq_length"], stored["num_samples"], case["seed"])
            assert (len(stream), stream.separate_final_epoch) == (stored["length"], stored["separate_final_epoch"])
            assert (stream.indices[0] + stored["sequence_range"][0]).tolist() == stored["document_index"]
            tokens = np.concatenate([piece for at in range(len(stream)) for piece in stream.window(at)])
            assert hashlib.sha256(tokens.astype("<i8").tobytes()).hexdigest() == stored["sha256_all_samples"]


def test_blends(folder, expected):
    for case in expected["blends"]:
        for (split, stored), samples in zip(case["splits"].items(), case["num_samples"], strict=True):
            if stored:
                parts = [sequences_of(folder, name, case, split) for name in case["datasets"]]
                blend = MegatronBlend(parts, case["weights"], case["seq_length"], samples, case["seed"])
                located = list(zip(stored["dataset_index"], stored["dataset_sample_index"], strict=True))
                assert [blend.locate(at) for at in range(len(blend))] == located
                assert list(map(len, blend.streams)) == [part["length"] for part in stored["parts"]]


def test_the_command_gives_megatrons_samples_and_says_the_cost(cli, wide, folder, expected):
    for case in expected["cases"] + expected["blends"]:
        names, samples = case.get("datasets") or [case["dataset"]], case["num_samples"][0]
        data = [folder / name for name in names]
        if case.get("weights"):
            data = [" ".join(f"{weight} {path}" for weight, path in zip(case["weights"], data, strict=True))]
        outcome = cli(
            *("inspect", "--model", wide, "--task", "pretrain", "--order", "megatron", "--json", "--step", 1),
            *(argument for path in data for argument in ("--data", path)),
            *("--max-length", case["seq_length"], "--seed", case["seed"], "--split", case["split"], "--limit", 6),
            *(("--max-steps", 1, "--batch-size", samples) if samples else ()),
        )
        assert samples_of(outcome.json["rows"]) == case["splits"]["train"]["first_samples"][:6][:samples]
        assert "at every start, and keeps 1 MiB" in outcome.err


def test_megatrons_options_at_the_end_of_a_document(wide, folder, expected):
    case = next(case for case in expected["cases"] if case["name"] == "eod_options")
    job = {"model": wide, "data": folder / case["dataset"], "task": "pretrain", "order": "megatron", "seed": 3}
    job |= {"max_length": 12, "batch_size": 1, "step": 1, "boundary_loss": False}
    for done, item in enumerate(case["splits"]["train"]["items"]):
        [row] = glmtune.inspect(**job, consumed_samples=done, max_steps=10 - done)["rows"]
        assert row["target_ids"] == np.where(item["loss_mask"], item["labels"], -100).tolist()
        assert row["position_ids"] == [item["position_ids"]]


def test_an_order_that_cannot_fit_is_refused_before_it_is_built(wide, folder):
    job = {"model": wide, "data": folder / "long_uint16", "task": "pretrain", "order": "megatron", "max_length": 256}
    with pytest.raises(glmtune.InputError, match=r"(?s)keeps [\d.]+ GiB.*Leave --order out"):
        glmtune.inspect(**job, max_steps=10**9, batch_size=4096)
