"""Unpacks the requests of `lfc import` and `lfc export`."""

import json
from pathlib import Path
from typing import Any

from lfc.megatron.exporting import check_export, export_checkpoint
from lfc.megatron.importing import import_checkpoint
from lfc.megatron.layout import Layout
from lfc.megatron.recipes import import_script
from lfc.megatron.settings import Settings


def run_job(job: str, request: dict[str, Any]) -> None:
    output, config = Path(request["output"]), None
    if "config" in request:
        config = Settings(json.loads(request["config"]), request["config_name"])
    if job == "import-checkpoint":
        import_checkpoint(Path(request["checkpoint"]), config, output)
    elif job == "import-script":
        is_model_folder = request.get("is_model_folder", False)
        import_script(request["script"], config, is_model_folder, output, runs=request["run"])
    elif job == "check-export" and config:
        check_export(config, Layout(**request["layout"]))
    else:
        layout = Layout(**request["layout"])
        export_checkpoint(request["config_name"], Path(request["model"]), layout, output)
