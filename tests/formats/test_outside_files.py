"""Files that come from elsewhere: why the Hub refused one, where Otter's tokenizer is, and large parquet tables."""

import errno
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import errors

from nanovwm import ImageModel, TextModel, WorldModel
from nanovwm.formats import hub, tables
from nanovwm.messages import InputError
from nanovwm.text.families import otter


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.GatedRepoError, "Accept its terms"),
        (errors.RepositoryNotFoundError, "no such repository"),
        (errors.RevisionNotFoundError, "no such branch"),
        (errors.DisabledRepoError, "disabled"),
        (errors.LocalEntryNotFoundError, "can't be reached"),
        (errors.HfHubHTTPError, "401 Client Error"),
    ],
)
def test_a_hub_error_keeps_its_cause(kind, cause):
    options = {"response": mock.Mock(headers={})} if issubclass(kind, errors.HfHubHTTPError) else {}
    refusal = mock.patch("huggingface_hub.snapshot_download", side_effect=kind("401 Client Error.\nMore", **options))
    with refusal, pytest.raises(InputError, match=f"owner/name .*{cause}"):
        hub.download("owner/name")


@pytest.mark.parametrize("path", ["runs/world", "run/world", "rnus/world", "Data/arm", "lab/typo", "lba/arm"])
def test_a_mistyped_path_is_not_sent_to_the_hub(path):
    Path("lab/arm").mkdir(parents=True)
    with mock.patch("huggingface_hub.snapshot_download") as download:
        for model_class in (WorldModel, ImageModel, TextModel):
            with pytest.raises(InputError, match="no such folder"):
                model_class.from_pretrained(path)
    download.assert_not_called()


def test_hub_ids_are_still_hub_ids_beside_folders_of_their_names():
    Path("models/ivideogpt-oxe-64-act-free").mkdir(parents=True)
    ids = ["thuml/ivideogpt-oxe-64-act-free", "amused/amused-256", "lerobot/pusht", "meta-llama/a", "rune/a@main"]
    assert all(hub.is_hub_id(name) for name in ids)


def test_otter_on_mpt_takes_the_tokenizer_that_its_config_names():
    assert otter.tokenizer_source({"text_config": {"model_type": "mpt", "tokenizer_name": "a/b"}}) == "a/b"
    assert otter.tokenizer_source({"text_config": {"model_type": "mpt"}}) == "EleutherAI/gpt-neox-20b"


def test_a_parquet_table_takes_no_memory_and_leaves_no_file(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    images = [{"bytes": rng.bytes(4000), "path": None} for _ in range(1000)]
    labels = pa.array([str(row // 300) for row in range(1000)]).dictionary_encode()
    pq.write_table(pa.table({"image": images, "label": labels}), "a.parquet", row_group_size=400)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = pa.total_allocated_bytes()
    columns = tables.read_columns(Path("a.parquet"))
    assert pa.total_allocated_bytes() - before < 100_000  # of 4 MB
    assert {name: cells.to_pylist() for name, cells in columns.items()} == pq.read_table("a.parquet").to_pydict()
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_parquet_in_parts_with_no_rows_or_with_no_room():
    Path("a.parquet").mkdir()
    for part, values in enumerate([[1, 2], [], [3]]):
        pq.write_table(pa.table({"x": pa.array(values, pa.int64())}), f"a.parquet/part.{part}.parquet")
    assert tables.read_columns(Path("a.parquet"))["x"].to_pylist() == [1, 2, 3]
    assert tables.read_columns(Path("a.parquet/part.1.parquet"))["x"].to_pylist() == []
    full = mock.patch("pyarrow.ipc.new_stream", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(InputError, match="set TMPDIR"):
        tables.read_columns(Path("a.parquet"))
