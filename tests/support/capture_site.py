"""Made-up rows, and a place for a test to send them."""

import itertools
import math
import random

from support.capture_rank import Rank
from support.clickhouse import (
    capture_environment,
    closed_port,
)
from support.product import run

# DMI's schema version 3, written down apart from the product's.
SHARED = (
    "model_id:s act_name:s direction:s phase:s global_batch_id:l dp_rank:i microbatch_id:i sample_index:i "
    "layer_no:i shard_rank:i token_start:l token_end:l attempt_id:i invocation_id:i dataset_id:i "
    "producer_rank:i"
)
SCHEMA = {
    "tensors": f"{SHARED} dtype:s shape:a bytes:s",
    "scalar_float": f"{SHARED} value:d",
    "scalar_int": f"{SHARED} value:l",
    "eval_phase_boundary": "model_id:s training_iteration_id:l phase:s eval_index:i boundary_type:s "
    "next_global_batch_id:l",
    "iteration_metadata": "model_id:s phase:s global_batch_id:l training_iteration_id:l eval_index:i "
    "producer_rank:i attempt_id:i status:i weights_updated:i expected_tensor_count:l",
    "phase_metadata": "model_id:s phase:s training_iteration_id:l eval_index:i producer_rank:i "
    "boundary_type:s global_batch_id_start:l global_batch_id_end:l expected_tensor_count:l",
    "topology_manifest": "model_id:s manifest_json:s",
    "capture_topology": "model_id:s producer_rank:i tp_rank:i tp_world_size:i pp_rank:i dp_rank:i cp_rank:i "
    "vocab_partition_size:l weight_layout_json:s",
}
TYPES = {"s": "String", "i": "Int32", "l": "Int64", "d": "Float64", "a": "Array(Int64)"}

AWKWARD = "x'); DROP TABLE t; -- \"`\\ ü/../%27 &?={a:b}\t\\'"


def columns(kind):
    return [(column[:-2], TYPES[column[-1]]) for column in SCHEMA[kind].split()]


def random_rows(kind, count, seed=0, **fixed):
    rng = random.Random(seed)
    values = {
        "String": lambda: rng.choice(["", "train", AWKWARD, "\0\r\n--"]) + "x" * rng.randrange(200),
        "Int32": lambda: rng.randrange(-(2**31), 2**31),
        "Int64": lambda: rng.randrange(-(2**63), 2**63),
        "Float64": lambda: rng.choice([rng.random(), math.nan, -math.inf, -0.0]),
        "Array(Int64)": lambda: [rng.randrange(2**40) for _ in range(rng.randrange(4))],
    }

    def value(name, column_type):
        return rng.randbytes(rng.choice([0, 127, 128, 20000])) if name == "bytes" else values[column_type]()

    rows = [{name: value(name, column_type) for name, column_type in columns(kind)} for _ in range(count)]
    return [row | {"model_id": "my-run"} | fixed for row in rows]


def keyed(**fields):
    """A row of a table of values."""
    zeros = {name: "" if kind == "String" else 0 for name, kind in columns("scalar_int")[:-1]}
    return zeros | {"model_id": "my-run", "phase": "train"} | fields


def numbered(numbers, **fields):
    return [keyed(global_batch_id=number, value=number, **fields) for number in numbers]


def assert_same(found, expected):
    """In any order, and with NaN equal to itself."""
    assert sorted(map(repr, found)) == sorted(map(repr, expected))


def mcapture(*arguments, status=0, **variables):
    return run("mcapture", *arguments, status=status, env=capture_environment(**variables))


class Site:
    """A server, and a database and folders that are one test's own."""

    def __init__(self, server, folder, stack):
        self.server, self.folder, self.stack = server, folder, stack
        self.database = folder.name
        self.spool = folder / "spool"
        self.logs = (folder / f"{number}.log" for number in itertools.count())

    def rank(self, variables=None, **settings):
        usual = {"model_id": "my-run", "host": self.server.host, "port": self.server.port}
        usual |= {"database": self.database, "spool_dir": self.spool, "patience": 60000}
        rank = Rank(next(self.logs), usual | settings, variables or {})
        self.stack.callback(rank.kill)
        return rank

    def leave_in_spool(self, kind, *batches, **settings):
        with closed_port() as port:
            rank = self.rank(port=port, patience=0, **settings).open()
            for rows in batches:
                rank.add(kind, rows, flush=True)
            return rank.close()

    def send(self, port=None, status=0):
        return mcapture("send", self.spool, "--dmi-db-port", port or self.server.port, status=status)

    def spooled(self):
        return sorted(self.spool.rglob("*.spool"))

    def rows(self, kind="scalar_int"):
        return self.server.rows(kind, self.database)
