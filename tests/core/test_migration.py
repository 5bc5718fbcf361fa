"""Stored files step up one format version at a time as they are read."""

import json
import shutil
from pathlib import Path

import pytest

import glmtune
from glmtune.core.config.recipe import checksum_comment
from glmtune.core.config.resolve import read_config
from glmtune.core.storage.manifest import read_manifest
from glmtune.core.storage.migration import MANIFEST_FORMAT, RUN_FORMAT, StoredFormat
from glmtune.training.checkpoint.run_folder import RunFolder


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1" / "lora", tmp_path / "run")


@pytest.mark.parametrize(("version", "seen"), [(1, [("first", 1), ("second", 2)]), (2, [("second", 2)]), (3, [])])
def test_each_later_migration_runs_once_and_in_order(version, seen):
    def migration(name):
        return lambda content: content | {"seen": [*content["seen"], (name, content["format_version"])]}

    stored = StoredFormat(migration("first"), migration("second"))
    assert stored.migrate({"format_version": version, "seen": []}, Path("a")) == {"format_version": 3, "seen": seen}


def test_a_run_and_its_manifest_are_migrated_on_reading_and_not_rewritten(run, monkeypatch):
    record = run / "run.yaml"
    record.write_text(before := record.read_text() + checksum_comment(read_config(record)[0]))
    for stored in (RUN_FORMAT, MANIFEST_FORMAT):
        monkeypatch.setattr(stored, "migrations", [lambda content: content | {"system": content["system"] + "!"}])
    migrated, manifest = RunFolder(run).read_record(), read_manifest(run / "final")
    assert (migrated["format_version"], migrated["system"]) == (manifest.format_version, manifest.system) == (2, "red!")
    RunFolder(run).check_record_is_as_written(migrated)  # A migrated value is not an edit.
    assert read_config(record)[0] == migrated
    assert record.read_text() == before


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (2, "has format version 2, and this glmtune reads up to version 1.\nUpgrade glmtune"),
        *((bad, "is damaged: it has no valid format_version") for bad in (0, "one", None)),
    ],
)
def test_a_newer_or_invalid_version_is_refused(run, version, message):
    record, manifest = run / "run.yaml", run / "final" / "glmtune.json"
    record.write_text(record.read_text().replace("format_version: 1", f"format_version: {json.dumps(version)}"))
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": version}))
    for read in (RunFolder(run).read_record, lambda: glmtune.train(record), lambda: read_manifest(run / "final")):
        with pytest.raises(glmtune.InputError, match=message):
            read()
