"""A run's log: a CSV file, TensorBoard's events and the learning curve."""

from __future__ import annotations

import csv
import importlib
import importlib.util
import math
import os
import time
from pathlib import Path

from hotloop._errors import CheckpointError

Row = dict[str, float]

COLUMNS = (
    "steps",
    "seconds",
    "episodes",
    "updates",
    "train_return",
    "eval_return",
    "eval_std",
    "critic_loss",
    "actor_loss",
    "alpha",
)


class _TensorBoard:
    """Writes through TensorBoard's own classes, which need neither torch nor TensorFlow."""

    def __init__(self, folder: Path, first_step: int) -> None:
        writers = importlib.import_module("tensorboard.summary.writer.event_file_writer")
        self._events = importlib.import_module("tensorboard.compat.proto.event_pb2")
        self._writer = writers.EventFileWriter(str(folder))
        # Hides what an earlier process logged after its last checkpoint.
        self._add(first_step, session_log={"status": self._events.SessionLog.START})

    def _add(self, step: int, **content: object) -> None:
        self._writer.add_event(self._events.Event(wall_time=time.time(), step=step, **content))

    def add(self, row: Row) -> None:
        known = [name for name in COLUMNS[1:] if not math.isnan(row[name])]
        values = [{"tag": name, "simple_value": row[name]} for name in known]
        self._add(int(row["steps"]), summary={"value": values})
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _read(path: Path) -> list[Row]:
    try:
        text = path.read_text()
        whole_lines = text[: text.rfind("\n") + 1].splitlines()  # a kill may have cut the last
        lines = csv.DictReader(whole_lines)
        return [{name: float(line[name] or "nan") for name in COLUMNS} for line in lines]
    except (ValueError, KeyError, csv.Error) as error:
        raise CheckpointError(
            f"{path} is not a run's log ({error!r}). Delete it to resume without it."
        ) from error


def _line(row: Row) -> str:
    cells = ("" if math.isnan(row[name]) else f"{row[name]:.12g}" for name in COLUMNS)
    return ",".join(cells) + "\n"


class Log:
    """The run's log, with one row per evaluation.

    A run that resumes at `steps` drops later rows, since it will play those steps again.
    """

    def __init__(self, folder: Path, steps: int) -> None:
        self._path = folder / "log.csv"
        earlier = _read(self._path) if steps and self._path.exists() else []
        self.rows = [row for row in earlier if row["steps"] <= steps]
        draft = folder / "log.tmp"
        draft.write_text(",".join(COLUMNS) + "\n" + "".join(map(_line, self.rows)))
        os.replace(draft, self._path)
        installed = importlib.util.find_spec("tensorboard") is not None
        self._board = _TensorBoard(folder / "tensorboard", steps + 1) if installed else None

    def add(self, row: Row) -> None:
        """Append a row. NaN marks a value that is not known yet."""
        self.rows.append(row)
        with self._path.open("a") as file:
            file.write(_line(row))
        if self._board:
            self._board.add(row)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def plot(self, path: Path, title: str) -> None:
        """Draw the return against steps and against time."""
        # A bare Figure needs no display, and leaves pyplot's state alone.
        from matplotlib.figure import Figure

        column = {name: [row[name] for row in self.rows] for name in COLUMNS}
        low = [row["eval_return"] - row["eval_std"] for row in self.rows]
        high = [row["eval_return"] + row["eval_std"] for row in self.rows]
        figure = Figure(figsize=(10, 4), layout="constrained")
        figure.suptitle(title)
        panels = figure.subplots(1, 2, sharey=True)
        for panel, name in zip(panels, ("steps", "seconds"), strict=True):
            panel.plot(column[name], column["eval_return"], marker=".", label="evaluation ± std")
            panel.fill_between(column[name], low, high, alpha=0.2)
            panel.plot(column[name], column["train_return"], linestyle="--", label="training")
            panel.set_xlabel(name)
            panel.grid(alpha=0.3)
        panels[0].set_ylabel("return")
        panels[0].legend()
        figure.savefig(path, dpi=120)
