"""Schedules in files: our versioned JSON, and the CSV of torch's pipelining."""

import csv
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from purescale.files import local_path, written_whole
from purescale.schedules.data import Action, Schedule, check_size
from purescale.schedules.validation import checked

SUFFIXES = (".json", ".csv")
MAX_BYTES = 2**28  # `save` writes less than this for the largest schedule.
_FORMAT, _VERSION = "purescale-schedule", 1

_ACTION = re.compile(r"([0-9]{1,9})([FBIWU])([0-9]{1,9})")
# torch dumps what it derives along with the work itself, and joins a forward to a backward that it overlaps.
_DERIVED = re.compile(r"[0-9]+(WAIT_)?((SEND|RECV)_[FB][0-9]+|UNSHARD|RESHARD|REDUCE_GRAD)")
_OVERLAPPED = re.compile(r"\(([^()]*)\)OVERLAP_F_B")


def save(schedule: Schedule, path: str | os.PathLike[str]) -> None:
    """Write a schedule to a `.json` file, or to a `.csv` file that torch's pipelining can load.

    A CSV numbers the microbatches in the order of the last stage's forwards, as torch needs.

    Raises:
        ValueError: The schedule is not valid, the suffix is neither, or the schedule is asynchronous and
            the file a CSV, which has no way to say so. Nothing is written then.

    Example:
        >>> ps.schedules.save(ps.schedule_microbatches("1f1b", devices=1, microbatches=2), "1f1b.csv")
    """
    path = local_path(path)
    text = (_write_csv if _is_csv(path) else _write_json)(checked(schedule))
    with written_whole(path) as file:
        file.write(f"{text}\n".encode())


def load(path: str | os.PathLike[str]) -> Schedule:
    """Read and validate a schedule from a `.json` file, or from a `.csv` file in torch's format.

    A CSV has a row for each device and an action in each cell, such as `2F0`: stage 2, forward, microbatch 0.
    Commas, semicolons or tabs separate the cells. Case, padding, empty cells and rows, and torch's
    communication and sharding actions are ignored.

    Raises:
        ValueError: The file is not a valid schedule. The message names the row and cell, or the action.

    Example:
        >>> schedule = ps.schedule_microbatches("1f1b", devices=2, microbatches=4)
        >>> ps.schedules.save(schedule, "1f1b.json")
        >>> ps.schedules.load("1f1b.json") == schedule
        True
    """
    path = local_path(path)
    read = _read_csv if _is_csv(path) else _read_json
    try:
        text = _read_text(path)
        check_size(sum(map(text.count, "FBIW")) - text.count("_F") - text.count("_B"))
        return checked(read(text))
    except UnicodeDecodeError as error:
        row = 1 + error.object.count(b"\n", 0, error.start)
        raise ValueError(f"{path}: row {row} is not UTF-8 text: save the file again as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def to_document(schedule: Schedule) -> dict[str, Any]:
    """The contents of a schedule's JSON file."""
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "placement": list(schedule.placement),
        "actions": [list(map(short_name, row)) for row in schedule.actions],
    }


def short_name(action: Action) -> str:
    """torch's notation: stage, kind, microbatch."""
    return f"{action.stage}{action.kind}{action.microbatch}"


def _write_json(schedule: Schedule) -> str:
    document = to_document(schedule)
    lines = ",\n".join(f"    {json.dumps(row)}" for row in document.pop("actions"))  # a line for each device
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in document.items())
    return f'{{\n{fields}  "actions": [\n{lines}\n  ]\n}}'


def _write_csv(schedule: Schedule) -> str:
    if schedule.updates:
        raise ValueError("torch's CSV has no updates, so it cannot hold an asynchronous schedule: use .json")
    # torch lists the losses as they are computed, and then looks them up by microbatch.
    last = ("F", schedule.stages - 1)
    losses = (action.microbatch for action in schedule.actions[schedule.placement[-1]] if action[:2] == last)
    numbers = {old: new for new, old in enumerate(losses)}
    rows = ([f"{stage}{kind}{numbers[n]}" for kind, stage, n in row] for row in schedule.actions)
    return "\n".join(map(",".join, rows))


def _read_text(path: Path) -> str:
    if path.stat().st_size <= MAX_BYTES:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)  # A pipe has no size.
        if len(data) <= MAX_BYTES:
            return data.decode("utf-8-sig")
    raise ValueError(f"the file is past the limit of {MAX_BYTES >> 20} MiB: is it a schedule?")


def _is_csv(path: Path) -> bool:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: a schedule's file ends in .json, or in .csv for torch's format")
    return path.suffix.lower() == ".csv"


def _parse(entry: object, where: str, kinds: str) -> Action:
    match = isinstance(entry, str) and _ACTION.fullmatch(entry.strip().upper())
    if match and match[2] in kinds:
        return Action(match[2], int(match[1]), int(match[3]))
    raise ValueError(
        f"{where} is {entry!r:.60}, not an action such as 2F0 (stage 2, forward, microbatch 0). "
        f"The kinds are {', '.join(kinds)}; remove any title, header or label"
    )


def _read_json(text: str) -> Schedule:
    try:
        document = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"this is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'this is not a schedule: it should be an object with "format": "{_FORMAT}"')
    version, placement, rows = (document.get(key) for key in ("version", "placement", "actions"))
    if version != _VERSION:
        raise ValueError(
            f'"version" is {json.dumps(version):.20}, and must be the number {_VERSION}: '
            "upgrade purescale if the file is newer"
        )
    if not isinstance(placement, list) or any(type(device) is not int for device in placement):
        raise ValueError('"placement" must list the device of each stage as whole numbers, such as [0, 1]')
    if not isinstance(rows, list) or not all(isinstance(row, list) for row in rows):
        raise ValueError('"actions" must hold a list for each device, such as [["0F0", "0B0"]]')
    for device, row in enumerate(rows):
        row[:] = [_parse(entry, f"actions[{device}][{n}]", "FBIWU") for n, entry in enumerate(row)]
    return Schedule(placement, rows)


def _read_csv(text: str) -> Schedule:
    rows: dict[int, list[Action]] = {}
    stage_rows: dict[int, int] = {}
    for row, where, action in _csv_actions(text):
        if stage_rows.setdefault(action.stage, row) != row:
            raise ValueError(
                f"{where}: {short_name(action)} is on the wrong device, since stage {action.stage} "
                f"is in row {stage_rows[action.stage]}. Give each device one row, not a column"
            )
        rows.setdefault(row, []).append(action)
    if not rows:
        raise ValueError("there are no actions: write a row for each device, such as 0F0,0B0")
    stages, devices = range(len(stage_rows)), {row: device for device, row in enumerate(rows)}
    if missing := set(stages) - set(stage_rows):
        raise ValueError(f"no row has an action of stage {min(missing)}: stages count from 0, without gaps")
    return Schedule([devices[stage_rows[stage]] for stage in stages], list(rows.values()))


def _csv_actions(text: str) -> Iterator[tuple[int, str, Action]]:
    """Each action with its row and the name of its cell, counted from 1 as in a spreadsheet."""
    separator = re.search(r"[,;\t]", _OVERLAPPED.sub("", text))
    reader = csv.reader(
        io.StringIO(text, newline=None), delimiter=separator[0] if separator else ",", skipinitialspace=True
    )
    try:
        for row, cells in enumerate(reader, 1):
            if row == 1 and cells and cells[0].startswith("sep="):  # Excel's hint
                continue
            for cell, written in enumerate(cells, 1):
                content, where = written.strip().upper(), f"row {row}, cell {cell}"
                if content and not _DERIVED.fullmatch(content):
                    overlapped = _OVERLAPPED.fullmatch(content)
                    for entry in overlapped[1].split(";") if overlapped else [written]:
                        yield row, where, _parse(entry, where, "FBIW")
    except csv.Error as error:
        raise ValueError(f"row {reader.line_num} is not CSV ({error}): put each action in a cell") from None
