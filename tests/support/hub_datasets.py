"""Build dataset repositories for the mock Hub. As a script, run the CLI commands on stdin against it."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout

import datasets
import yaml
from huggingface_hub import constants

from hf_syntax.cli import main


def build_repository(configs):
    """Convert `{config: {split: dataset}}` to Parquet files and a dataset card that lists them."""
    files, config_entries = {}, []
    for config, splits in configs.items():
        for split, rows in splits.items():
            rows.to_parquet(buffer := io.BytesIO())
            files[f"{config}/{split}-00000-of-00001.parquet"] = buffer.getvalue()
        paths = [{"split": split, "path": f"{config}/{split}-*"} for split in splits]
        config_entries.append({"config_name": config, "data_files": paths})
    return files | {"README.md": f"---\n{yaml.safe_dump({'configs': config_entries})}---\n".encode()}


if __name__ == "__main__":
    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    # These features would send requests to hosts other than the mock endpoint.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    results = []
    for command in json.load(sys.stdin):
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            status = main(command)
        results.append([status, (stderr if status else stdout).getvalue()])
    print(json.dumps(results))
