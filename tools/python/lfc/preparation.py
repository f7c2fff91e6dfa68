"""The `prepare` command: raw files to token files, and a report that marks them as whole."""

import os
from pathlib import Path

from lfc import InputError
from lfc.pretraining_data import write_documents
from lfc.progress import Progress
from lfc.request import Request
from lfc.token_files import draft_of, folder_for
from lfc.tuning_data import write_samples


def prepare(request: Request) -> None:
    for file in request.files:
        if not os.access(file, os.R_OK):
            raise InputError(f"{request.key}: cannot read {file}; check its path and permissions")
    progress = Progress(sum(file.stat().st_size for file in request.files))
    write = write_documents if request.task == "pretrain" else write_samples
    try:
        with folder_for(request.prefix):
            lines = write(request, progress)
    except InputError as error:
        raise InputError(f"{request.key}: {error}") from error
    finally:
        progress.clear()

    report = Path(f"{request.prefix}.report.txt")
    draft = draft_of(report)
    try:
        draft.write_text("".join(f"{line}\n" for line in lines), "utf-8", "backslashreplace")
        draft.replace(report)
    finally:
        draft.unlink(missing_ok=True)
