#!/usr/bin/env python3
"""Follows a metrics file of mrun, and sends it to Weights & Biases or MLflow.

Run it where there is a network, such as a login node. It can be stopped and started again at any time, and
goes on where it was. Each step is sent once, however often the job is resumed.
"""

import argparse
import contextlib
import fcntl
import hashlib
import importlib
import json
import os
import re
import secrets
import signal
import sys
import time
import urllib.parse
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Protocol

Record = dict[str, Any]

VERSION = "@PROJECT_VERSION@"
COMPLETION = """_mtrack_complete() {
  COMPREPLY=()
  case ${COMP_WORDS[COMP_CWORD - 1]} in --wandb | --mlflow | --name) return ;; esac
  [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] || return 0
  local options="-h --help --version --completion --wandb --mlflow --name --once"
  mapfile -t COMPREPLY < <(compgen -W "$options" -- "${COMP_WORDS[COMP_CWORD]}")
}
complete -o default -F _mtrack_complete mtrack
"""

POLL_SECONDS = 2
RECORDS_AT_ONCE = 500
LONGEST_LINE = 64 << 20
# Weights & Biases' client buffers what it is given, and loses that if it is killed.
WANDB_BUFFER_SECONDS = 60

# The names are those of mrun's TensorBoard tags.
SYSTEM_FIELDS = {"tokens_per_s", "step_seconds", "mfu", "device_bytes"}
EXPERT_FIELDS = {"balance_loss", "z_loss", "dropped_tokens", "dropped_fraction"}


class TrackError(Exception):
    pass


def say(text: str) -> None:
    print(f"mtrack: {text}", file=sys.stderr, flush=True)


def series_of(record: Record) -> str:
    if "eval_loss" in record:
        return f"{record['split']} {record.get('source', '')}"
    return "checkpoint" if "checkpoint" in record else "train"


def training_scalars(record: Record) -> dict[str, Any]:
    scalars = {}
    for field, value in record.items():
        if field in SYSTEM_FIELDS:
            scalars[f"system/{field}"] = value
        elif field in EXPERT_FIELDS or field.startswith("expert_"):
            scalars[f"experts/{field.removeprefix('expert_')}"] = value
        elif field.startswith("layer_"):
            parts = ["embedding", *(f"layer_{index}" for index in range(len(value) - 2)), "head"]
            kind = field.removeprefix("layer_").removesuffix("s")
            scalars |= {f"{kind}/{part}": norm for part, norm in zip(parts, value, strict=True)}
        elif field not in ("step", "time"):
            scalars[f"train/{field}"] = value
    return scalars


def name_of(source: str) -> str:
    """MLflow takes few other characters, and no path that could be shortened."""
    parts = (re.sub(r"[^\w.-]", "_", part).strip(".") for part in re.sub(r"[${}]", "", source).split("/"))
    return "/".join(filter(None, parts))[-200:].strip("/.") or "_"


def scalars_of(record: Record) -> dict[str, float]:
    values: dict[str, Any] = {}
    if "checkpoint" in record:
        values = {
            f"checkpoint/{field}": record[field] for field in ("bytes", "stall_seconds", "write_seconds")
        }
    elif "eval_loss" in record:
        split, source = record["split"], record.get("source")
        if source is None or record.get("only_source"):
            values = {f"{split}/loss": record["eval_loss"], f"{split}/perplexity": record["perplexity"]}
        if source is not None:
            values[f"{split}_by_source/{name_of(source)}"] = record["eval_loss"]
    else:
        values = training_scalars(record)
    return {name: float(value) for name, value in values.items() if isinstance(value, int | float)}


def flattened(config: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def checkpoint_key(record: Record, key: str) -> str:
    return str(record.get("config", {}).get("checkpoint", {}).get(key) or "")


class MetricsFile:
    """What mrun has appended, one run after another. A line counts once it has its end."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file
        self.first: Record = {}
        self.is_over = False  # Another run follows.
        # The first record of each run so far, by its checkpoints' folder.
        self.earlier: dict[str, Record] = {}

    def begin_run(self) -> bool:
        """Whether it has a record yet."""
        self.first, self.is_over = {}, False
        for start, record in self.lines():
            folder = checkpoint_key(record, "dir")
            self.first = self.earlier[folder] = (
                record if record["step"] == 1 else self.earlier.get(folder, record)
            )
            self.file.seek(start)
            return True
        return False

    def starts_another_run(self, record: Record) -> bool:
        """A branch is one, and so is its parent after it. A run whose folder has only moved is not."""
        if "config" not in record or "config" not in self.first:
            return False
        if record["step"] == 1:
            # With the same config, it is a restart from before the first checkpoint.
            return bool(self.first["config"] != record["config"])
        folder = checkpoint_key(record, "dir")
        is_elsewhere = folder != checkpoint_key(self.first, "dir")
        return is_elsewhere and (folder in self.earlier or checkpoint_key(record, "branch_from") != "")

    def lines(self) -> Iterator[tuple[int, Record]]:
        """Each further record, and where it starts."""
        while True:
            start = self.file.tell()
            line = self.file.readline(LONGEST_LINE)
            if not line.endswith(b"\n") and len(line) < LONGEST_LINE:
                self.file.seek(start)
                return
            try:
                record = json.loads(line)
            except ValueError:
                # A killed run leaves the start of a record.
                if not line.strip() or b'{"step"'.startswith(line.strip(b"\r\n\0")[:7]):
                    continue
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                raise TrackError(f"{self.path}: the line at byte {start} is not a record of `mrun --metrics`")
            if self.starts_another_run(record):
                self.file.seek(start)
                self.is_over = True
                return
            yield start, record

    def news(self) -> Iterator[Record]:
        """Leaves out the steps that a resumed run has gone back on. Only their places are held in memory."""
        self.require_same_file()
        kept: list[tuple[int, int]] = []
        trained = 0
        for start, record in self.lines():
            if series_of(record) == "train":
                if record["step"] <= trained:
                    kept = [(step, place) for step, place in kept if step < record["step"]]
                trained = record["step"]
            kept.append((record["step"], start))
        end = self.file.tell()
        for _, start in kept:
            self.file.seek(start)
            yield json.loads(self.file.readline())
        self.file.seek(end)

    def require_same_file(self) -> None:
        # On NFS, only opening a file is sure to show what another machine has written.
        with self.path.open("rb") as again:
            now = os.fstat(again.fileno())
        if not os.path.samestat(now, os.fstat(self.file.fileno())) or now.st_size < self.file.tell():
            raise TrackError(f"{self.path} has been replaced; start again, to follow it as a new run")


class Progress:
    """What has been sent of one run to one place, in a file that only one mtrack may hold."""

    def __init__(self, folder: Path, key: str, buffer_seconds: float, stack: contextlib.ExitStack) -> None:
        """What was sent within the last `buffer_seconds` before a kill is sent again."""
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
        lock = stack.enter_context(self.path.with_suffix(".lock").open("w"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise TrackError("another mtrack is already sending this run there") from error
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.run: str = stored.get("run", secrets.token_hex(8))
        stored = stored.get("settled", stored)
        self.trained: int = stored.get("trained", 0)
        # Stored weights may be scored in any order.
        self.others: set[str] = set(stored.get("others", []))
        self.buffer_seconds = buffer_seconds
        self.positions: deque[tuple[float, Record]] = deque()  # The first has left the client's buffer.
        self.save()

    def forget(self) -> None:
        self.trained, self.others = 0, set()

    def takes(self, record: Record) -> bool:
        if series_of(record) == "train":
            before, self.trained = self.trained, max(self.trained, record["step"])
            return self.trained > before
        name = f"{series_of(record)} {record['step']}"
        is_new = name not in self.others
        self.others.add(name)
        return is_new

    def save(self) -> None:
        self.positions.append((time.monotonic(), {"trained": self.trained, "others": list(self.others)}))
        self.settle(self.buffer_seconds, has_moved=True)

    def settle(self, buffer_seconds: float, has_moved: bool = False) -> None:
        while len(self.positions) > 1 and time.monotonic() - self.positions[1][0] >= buffer_seconds:
            self.positions.popleft()
            has_moved = True
        if not has_moved:
            return
        settled = {"settled": self.positions[0][1]} if len(self.positions) > 1 else {}
        partial = self.path.with_suffix(".partial")
        partial.write_text(json.dumps({"run": self.run, **self.positions[-1][1], **settled}))
        partial.replace(self.path)


class Tracker(Protocol):
    def configure(self, config: Record, step: int) -> None: ...
    def send(self, records: list[Record]) -> None: ...
    def close(self) -> None: ...


def client(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TrackError(f"{error}; install it with `{sys.executable} -m pip install {package}`") from error


class Wandb:
    def __init__(self, project: str, name: str, progress: Progress) -> None:
        wandb = client("wandb", "wandb")
        entity, _, project = project.rpartition("/")
        # The client would otherwise describe the login node, and the checkout that it was started in.
        settings = wandb.Settings(
            x_disable_stats=True,
            x_disable_meta=True,
            x_save_requirements=False,
            disable_git=True,
            console="off",
        )
        self.run = wandb.init(
            entity=entity or None,
            project=project,
            id=progress.run,
            name=name,
            resume="allow",
            settings=settings,
        )
        # Its own step cannot go back, and a checkpoint's record comes some steps late.
        self.run.define_metric("*", step_metric="step")

    def configure(self, config: Record, step: int) -> None:
        self.run.config.update(config, allow_val_change=True)

    def send(self, records: list[Record]) -> None:
        for record in records:
            when = {"_timestamp": record["time"]} if "time" in record else {}
            self.run.log({"step": record["step"], **when, **scalars_of(record)})

    def close(self) -> None:
        self.run.finish()


class Mlflow:
    def __init__(self, uri: str, name: str, progress: Progress) -> None:
        self.mlflow = client("mlflow", "mlflow-skinny")
        self.client = self.mlflow.MlflowClient(uri)
        title = os.environ.get("MLFLOW_EXPERIMENT_NAME", "mplan")
        found = self.client.get_experiment_by_name(title)
        experiment = found.experiment_id if found else self.client.create_experiment(title)
        runs = self.client.search_runs([experiment], f"tags.mtrack = '{progress.run}'")
        if not runs:
            progress.forget()
            runs = [self.client.create_run(experiment, tags={"mtrack": progress.run}, run_name=name)]
        run = runs[0]
        self.id, self.start, self.params = run.info.run_id, run.info.start_time, dict(run.data.params)
        self.client.update_run(self.id, status="RUNNING")

    def configure(self, config: Record, step: int) -> None:
        """A parameter cannot change, so a later value becomes a tag."""
        entities = self.mlflow.entities
        values = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in flattened(config)
        }
        values = {key: value[:5000] for key, value in values.items()}
        params = [entities.Param(key, value) for key, value in values.items() if key not in self.params]
        tags = [
            entities.RunTag(f"{key} from step {step}", value)
            for key, value in values.items()
            if self.params.get(key, value) != value
        ]
        self.client.log_batch(self.id, params=params, tags=tags)
        self.params |= values

    def send(self, records: list[Record]) -> None:
        metrics = []
        for record in records:
            # The server ignores a point that it has, so a batch that was cut off may be sent again.
            when = int(record["time"] * 1000) if "time" in record else self.start
            for name, value in scalars_of(record).items():
                metrics.append(self.mlflow.entities.Metric(name, value, when, record["step"]))
        self.client.log_batch(self.id, metrics=metrics, synchronous=True)

    def close(self) -> None:
        self.client.set_terminated(self.id)


def batches(records: Iterator[Record]) -> Iterator[list[Record]]:
    batch = []
    for record in records:
        batch.append(record)
        if len(batch) == RECORDS_AT_ONCE:
            yield batch
            batch = []
    if batch:
        yield batch


class Follower:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.is_told_to_stop = False

    def waits(self) -> bool:
        if not self.args.once and not self.is_told_to_stop:
            time.sleep(POLL_SECONDS)
        return not self.args.once and not self.is_told_to_stop

    def defer_signals(self) -> None:
        """Between sending a batch and noting it is no time to stop. Under nohup, a hang-up stays ignored."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: setattr(self, "is_told_to_stop", True))

    def connect(self, first: Record, stack: contextlib.ExitStack) -> tuple[Tracker, Progress]:
        args, place = self.args, self.args.metrics.resolve()
        variables = (
            ["WANDB_ENTITY", "WANDB_BASE_URL", "WANDB_MODE"] if args.wandb else ["MLFLOW_EXPERIMENT_NAME"]
        )
        key = json.dumps([first, args.wandb, args.mlflow, *map(os.environ.get, variables)])
        buffer_seconds = WANDB_BUFFER_SECONDS if args.wandb else 0
        progress = Progress(place.with_name(f"{place.name}.mtrack"), key, buffer_seconds, stack)
        name = args.name or f"{place.parent.name}/{place.stem}"
        say(f"connecting to {'Weights & Biases' if args.wandb else 'MLflow'}")
        tracker: Tracker = (
            Wandb(args.wandb, name, progress) if args.wandb else Mlflow(args.mlflow, name, progress)
        )

        def close() -> None:
            tracker.close()
            progress.settle(0)

        stack.callback(close)
        return tracker, progress

    def send_run(self, metrics: MetricsFile, tracker: Tracker, progress: Progress) -> None:
        sent = known = 0
        while True:
            for batch in batches(metrics.news()):
                for record in batch:
                    if "config" in record:
                        tracker.configure(record["config"], record["step"])
                if fresh := [record for record in batch if progress.takes(record)]:
                    tracker.send(fresh)
                    progress.save()
                sent, known = sent + len(fresh), known + len(batch) - len(fresh)
                if self.is_told_to_stop:
                    break
            progress.settle(progress.buffer_seconds)
            if metrics.is_over or not self.waits():
                break
        say(f"sent {sent:,} records, up to step {progress.trained:,}; {known:,} more had been sent before")

    def follow(self) -> None:
        path = self.args.metrics
        if not self.args.once and not path.exists():
            say(f"waiting for {path}")
            while not path.exists():
                time.sleep(POLL_SECONDS)
        with path.open("rb") as file:
            metrics = MetricsFile(path, file)
            while not metrics.begin_run():
                if not self.waits():
                    raise TrackError(f"{path} has no record yet")
            while True:
                with contextlib.ExitStack() as stack:
                    tracker, progress = self.connect(metrics.first, stack)
                    self.defer_signals()
                    self.send_run(metrics, tracker, progress)
                if not metrics.is_over or self.is_told_to_stop:
                    return
                say("another run follows in the file")
                metrics.begin_run()


def server_of(uri: str) -> str:
    """Moves a login to the client's variables, since the client prints its URI."""
    if re.match(r"([^/]*@)?[\w.-]+:\d+(/|$)", uri):
        raise argparse.ArgumentTypeError("it must start with http:// or https://")
    parts = urllib.parse.urlsplit(uri)
    if parts.scheme not in ("http", "https"):
        return uri
    if parts.username:
        os.environ["MLFLOW_TRACKING_USERNAME"] = urllib.parse.unquote(parts.username)
        os.environ["MLFLOW_TRACKING_PASSWORD"] = urllib.parse.unquote(parts.password or "")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], path=parts.path.rstrip("/")).geturl()


class PrintCompletion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        try:
            os.write(sys.stdout.fileno(), COMPLETION.encode())
        except OSError as error:
            parser.exit(1, f"mtrack: error: cannot write the output: {error.strerror}\n")
        parser.exit()


def main() -> int:
    parser = argparse.ArgumentParser(prog="mtrack", description=__doc__)
    parser.add_argument("metrics", type=Path, help="the file of `mrun --metrics`; it need not exist yet")
    tracker = parser.add_mutually_exclusive_group(required=True)
    tracker.add_argument(
        "--wandb", metavar="PROJECT", help="a project of Weights & Biases, or ENTITY/PROJECT"
    )
    tracker.add_argument("--mlflow", metavar="URI", type=server_of, help="a tracking server of MLflow")
    parser.add_argument("--name", help="of the run (default: the file's folder and name)")
    parser.add_argument("--once", action="store_true", help="send what the file holds now, and exit")
    parser.add_argument("--version", action="version", version=f"mtrack {VERSION}")
    parser.add_argument(
        "--completion", action=PrintCompletion, nargs=0, help="print a completion script for bash"
    )
    args = parser.parse_args()
    if not (args.wandb or args.mlflow):
        parser.error("the tracker's name is empty")
    try:
        Follower(args).follow()
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # Each client has errors of its own.
        say(f"error: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
