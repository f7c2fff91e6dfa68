"""Unpacks the requests of `lfc import` and `lfc export`."""

import json
from pathlib import Path
from typing import Any

from lfc.megatron.configs import read_config
from lfc.megatron.exporting import check_export, export_checkpoint
from lfc.megatron.importing import import_checkpoint
from lfc.megatron.layout import Layout
from lfc.megatron.recipes import import_script


def run_job(job: str, request: dict[str, Any]) -> None:
    output, allows, config = Path(request["output"]), request["allow_mismatch"], None
    if "config" in request:
        values = json.loads(request["config"])
        config = read_config(values, request["complete_config"], request["config_name"])
    if job == "import-checkpoint":
        import_checkpoint(Path(request["checkpoint"]), config, output, allows_mismatch=allows)
    elif job == "import-script":
        is_folder, runs = request.get("is_model_folder", False), request["run"]
        import_script(request["script"], config, is_folder, output, runs, allows)
    elif config and job == "check-export":
        check_export(config, Layout(**request["layout"]), allows_mismatch=allows)
    elif config:
        export_checkpoint(config, Path(request["model"]), Layout(**request["layout"]), output)
