"""`mplan import` on what only a real run could know, and on scripts that would do harm or never end."""

import json
import os
import re
import subprocess

import pytest

from support.importing import LAUNCH, config_of, import_text, imported, refusal
from support.product import BIN, IS_SANITIZED


def seed_of(folder, script, *options):
    return config_of(folder, f"{script}\n{LAUNCH} --seed $SEED", *options)["train"]["seed"]


# Unknown values


def test_an_unknown_that_does_not_matter_is_no_error(tmp_path):
    script = f"""HOST=$(hostname | cut -d. -f1); PORT=$((10000 + RANDOM % 100))
for node in $(scontrol show hostnames); do ssh $node true; done
while ! ping -c1 $HOST; do sleep 1; done
{LAUNCH} --wandb-exp-name run-$(date +%s) --tensorboard-dir tb/$HOST $EXTRA 2>&1 | tee $HOST.log
"""
    _, messages = imported(tmp_path, script)
    assert "`--tensorboard-dir` is left out" in messages
    assert "`$EXTRA` is taken to be empty" in messages


def test_an_unknown_that_matters_is_traced_and_can_be_supplied(tmp_path):
    script = "\nGPUS=$(nvidia-smi -L | wc -l)\nSEED=$((GPUS * 2))"
    errors = refusal(tmp_path, f"{script}\n{LAUNCH} --seed $SEED")
    assert re.search(r"run.sh:4:\d+: error: `--seed` depends on", errors)
    assert "at run.sh:2:" in errors
    assert "--env GPUS=VALUE" in errors
    assert seed_of(tmp_path, script, "--env", "GPUS=4") == 8


@pytest.mark.parametrize(
    ("script", "seed"),
    [
        ("if grep -q a b; then SEED=5; else SEED=5; fi", 5),
        ("SEED=5; [ -f /no/image ] || { echo missing; exit 1; }", 5),
        ("SEED=5; if [ $(squeue | wc -l) -gt 1 ]; then sbatch $0; exit; fi", 5),
        ("SEED=5; die() { exit 1; }; command -v x >/dev/null || die", 5),
        ('SEED=5; if [ -z "$A" ] || [ -z "$B" ]; then exit 1; fi', 5),
        ('SEED=5; if [ "$FAST" = 1 ]; then SEED=6; fi', 5),
        ('if [ -z "$SEED" ]; then SEED=7; fi', 7),
        ("X=$1; SEED=${X:-8}", 8),
        ('N=7; SEED=$(echo "($N + 2) * 10 / 4" | bc)', 22),
        ("SEED=$(bc <<< '7 % 4')", 3),
    ],
)
def test_conditions_that_leave_one_answer(script, seed, tmp_path):
    assert seed_of(tmp_path, script) == seed


@pytest.mark.parametrize(
    "script",
    [
        "if [ -f /no/file ]; then SEED=1; else SEED=2; fi",
        "SEED=1; grep -q a b && SEED=2",
        "case $SIZE in 7b) SEED=1 ;; 13b) SEED=2 ;; *) exit 1 ;; esac",
        'if [ "$1" = a ]; then SEED=1; elif [ "$1" = b ]; then SEED=2; else exit 1; fi',
        "SEED=0; while read line; do SEED=$((SEED + 1)); done < list",
        "SEED=0; for file in /data/*.bin; do SEED=$((SEED + 1)); done",
        "SEED=0; for i in 1 2; do [ -f /no/$i ] || continue; SEED=$i; done",
        "SEED=0; while true; do [ -f /no/$SEED ] || break; SEED=$((SEED + 1)); done",
        "pick() { SEED=1; [ -d /no ] && return; SEED=2; }; pick",
        "i=0; while [ $i -lt 9 ]; do SEED=$i; [ -f /no ] && break; i=$((i + 1)); done",
        "SEED=$(echo 'scale=1; 7 / 2' | bc)",
        "SEED=$(echo '010 + 1' | bc)",
        "SEED=$(echo '7 / 2' | bc -l)",
        "SEED=$(expr 1+2)",
        "FILES=($(ls)); SEED=${#FILES[@]}",
        "set -- $(ls); SEED=$#",
        "set -- /data/*.bin; SEED=$#",
        "set -- $(ls) 5; SEED=$2",
        "set -- $(ls); SEED=${2:-5}",
        "set -- $(ls) 5; shift; SEED=$1",
        'FILES=($(ls)); count() { SEED=$#; }; count "${FILES[@]}"',
        "[ -f /no/file ] && shopt -s nocasematch; SEED=1; [[ a == A ]] && SEED=2",
    ],
)
def test_no_answer_is_made_up(script, tmp_path):
    assert "`--seed` depends on" in refusal(tmp_path, f"{script}\n{LAUNCH} --seed $SEED")


def test_the_user_decides_a_condition(tmp_path):
    script = "SEED=1\nif [ -f /no/file ]; then SEED=2; fi"
    assert "--assume 2=true" in refusal(tmp_path, f"{script}\n{LAUNCH} --seed $SEED")
    assert seed_of(tmp_path, script, "--assume", "2=true") == 2
    assert seed_of(tmp_path, script, "--assume", "2=false") == 1


def test_assumptions_are_stated(tmp_path):
    _, messages = imported(tmp_path, f"\n[ -f /no/image ] || exit 1\n{LAUNCH} --seed ${{SEED:-3}}")
    assert "taken to be unset: $SEED" in messages
    assert "the check at run.sh:2:1" in messages


def test_the_user_chooses_among_launches(tmp_path):
    script = f"for seed in 3 4; do {LAUNCH} --seed $seed; done"
    assert "can launch 2 different runs" in refusal(tmp_path, script)
    assert config_of(tmp_path, script, "--launch", 2)["train"]["seed"] == 4
    assert config_of(tmp_path, f"while true; do {LAUNCH} --seed 5; sleep 9; done")["train"]["seed"] == 5


def test_a_sourced_file_that_is_missing_may_hold_the_model(tmp_path):
    script = f"source /cluster/model.sh\n{LAUNCH} $MODEL"
    errors = refusal(tmp_path, script)
    assert "cannot read `/cluster/model.sh`" in errors
    assert "`$MODEL` at run.sh:2" in errors
    (tmp_path / "model.sh").write_text("\nMODEL='--num-layers 3 --xielu'")
    assert "model.sh:2:23: error: `--xielu`" in refusal(tmp_path, script, "--path-map", "/cluster=.")


@pytest.mark.parametrize(
    "line",
    [
        'export $(grep -v "^#" .env | xargs)',
        'eval "$(python settings.py)"',
        "eval $(first) $(second)",
        'eval "$(name)=1"',
        'while read -r line; do declare "$line"; done < .env',
        'printf -v "$(name)" 1',
        "source <(python settings.py)",
    ],
)
def test_settings_that_a_program_prints_are_warned_of(line, tmp_path):
    _, messages = imported(tmp_path, f"\n{line}\n{LAUNCH}")
    assert re.search(r"run.sh:2:\d+: warning: .*what it sets is not known \[unread-file\]", messages)
    assert "`$MORE` at run.sh:2" in refusal(tmp_path, f"{line}\n{LAUNCH} $MORE")


@pytest.mark.parametrize(
    "line", ['eval "$(conda shell.bash hook)"', 'eval "HOST=$(hostname)"', "export HOST=$(hostname)"]
)
def test_what_sets_only_known_names_is_not_warned_of(line, tmp_path):
    assert "[unread-file]" not in imported(tmp_path, f"{line}\n{LAUNCH}")[1]


@pytest.mark.parametrize(
    ("line", "is_stale"),
    [
        ("echo SEED=6 > made.sh", True),
        ("cat >> $PWD/./made.sh <<END\nSEED=6\nEND", True),
        ("({ echo SEED=6; } &> made.sh)", True),
        ("echo SEED=6 | tee made.sh", True),
        ("sed -i s/5/6/ made.sh", True),
        ("cp /other/made.sh .", True),
        ("python make.py --output=made.sh", True),
        ("cp made.sh /logs; sed s/5/6/ made.sh > other.sh 2>&1; cat < made.sh", False),
    ],
)
def test_a_file_that_the_script_writes_is_not_read_as_it_was(line, is_stale, tmp_path):
    (tmp_path / "made.sh").write_text("SEED=5")
    script = f"{line}\nsource made.sh"
    if is_stale:
        errors = refusal(tmp_path, f"{script}\n{LAUNCH} --seed $SEED")
        assert "the script changes `made.sh` before it reads it" in errors
        assert "`--seed` depends on" in errors
    else:
        assert seed_of(tmp_path, script) == 5
    assert seed_of(tmp_path, f"source made.sh\n{line}") == 5


def data_of(folder, script, blend, *options):
    launch = LAUNCH.replace("--mock-data", f"--data-path {blend}")
    report, messages = imported(folder, f"{script}\n{launch}", *options)
    return report["config"]["data"], messages


def test_a_blend_that_a_loop_builds_starts_empty(tmp_path):
    script = 'for i in 1 2; do BLEND="$BLEND 0.$i /d/p_$i"; done'
    data, messages = data_of(tmp_path, script, "$BLEND")
    assert (data["paths"], data["weights"]) == (["/d/p_1", "/d/p_2"], [0.1, 0.2])
    assert "run.sh:1:18: warning: `$BLEND` is taken to be empty" in messages
    assert data_of(tmp_path, script, "$BLEND", "--env", "BLEND=")[0] == data
    assert data_of(tmp_path, script, "$BLEND", "--env", "BLEND=1 /a")[0]["paths"][0] == "/a"


@pytest.mark.parametrize(
    ("script", "paths"),
    [
        ("DATA=$DATA/x", ["${DATA}/x"]),
        ('DATA="1 $DATA"', ["${DATA}"]),
        ('DATA="$DATA/a $DATA/b"', ["${DATA}/a", "${DATA}/b"]),
        (': ${DATA:?}; DATA="$DATA /b"', ["${DATA}", "/b"]),
        ('export CFLAGS="$CFLAGS -O2" PATH=$PATH:/x; DATA="$FIRST /b"', ["${FIRST}", "/b"]),
    ],
)
def test_a_path_from_the_environment_stays(script, paths, tmp_path):
    data, messages = data_of(tmp_path, script, "$DATA")
    assert data["paths"] == paths
    assert "[unset-variable]" not in messages


@pytest.mark.parametrize("script", ['source /no/file; DATA="$DATA /b"', 'DATA="$WEIGHT /a 0.5 /b"'])
def test_an_unknown_start_of_a_blend_is_no_path(script, tmp_path):
    launch = LAUNCH.replace("--mock-data", "--data-path $DATA")
    assert "`--data-path` depends on" in refusal(tmp_path, f"{script}\n{launch}")


@pytest.mark.parametrize(
    ("script", "blend"),
    [
        ("", "${BLEND[@]}"),
        ("", '"${BLEND[@]}"'),
        ("", '"${BLEND[*]}"'),
        ("", "$BLEND"),
        ("", '/data/"${BLEND[@]}"'),
        ("COPY=($BLEND)", '"${COPY[@]}"'),
        ("COPY=$BLEND", "$COPY"),
        ('torchrun() { eval "command torchrun $*"; }', '"$BLEND"'),
    ],
)
def test_a_blend_from_an_unread_file_is_not_one_path(script, blend, tmp_path):
    script = f"source /no/file\n{script}"
    launch = LAUNCH.replace("--mock-data", f"--data-path {blend}")
    errors = refusal(tmp_path, f"{script}\n{launch}")
    assert "`--data-path` depends on" in errors
    assert "--env BLEND=VALUE" in errors


@pytest.mark.parametrize(("blend", "path"), [('"$DATA"', "${DATA}"), ("$ROOT/web", "${ROOT}/web")])
def test_one_path_from_an_unread_file_stays(blend, path, tmp_path):
    assert data_of(tmp_path, "source /no/file", f"{blend} --save $SAVES")[0]["paths"] == [path]


def test_a_variable_that_only_another_branch_sets_is_empty(tmp_path):
    _, messages = imported(tmp_path, f'if [ "$MOE" = 1 ]; then MORE="--num-experts 4"; fi\n{LAUNCH} $MORE')
    assert "`$MORE` is taken to be empty, as nothing that runs before this sets it" in messages


def test_a_read_only_variable_keeps_its_value(tmp_path):
    report, messages = imported(tmp_path, f"readonly SEED=5\nSEED=6\n{LAUNCH} --seed $SEED")
    assert report["config"]["train"]["seed"] == 5
    assert "run.sh:2:1: warning: `SEED` is read-only" in messages


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("sbatch job.sh", "hands over to `job.sh`"),
        ("ssh node 'python pretrain_gpt.py --bf16'", "hands over to `ssh`"),
        ("echo python pretrain_gpt.py --bf16", "found no launch"),
        (f"[ $# = 2 ] ||\n  exit 1\n{LAUNCH}", "run.sh:2:3: error: the script exits here"),
        (f'\nA="open\n{LAUNCH}', 'run.sh:2:3: error: this `"` is never closed'),
        (f"if true; then\n{LAUNCH}", "this `if` is never closed"),
        (f"A=$((1.5 * 2))\n{LAUNCH}", "bash cannot compute `1.5 * 2`"),
        (f"A=$((1 / 0))\n{LAUNCH}", "divides by zero"),
    ],
)
def test_a_script_without_a_launch_is_explained(script, message, tmp_path):
    assert message in refusal(tmp_path, script)


def test_flags_that_a_comment_cuts_off_are_warned_of(tmp_path):
    _, messages = imported(tmp_path, f"{LAUNCH} \\\n  # --seed 1 \\\n  --swiglu")
    assert "run.sh:3:3: warning: `--swiglu` starts a command of its own" in messages


# Nothing is run


@pytest.mark.skipif(IS_SANITIZED, reason="LeakSanitizer starts a process of its own")
def test_no_process_starts_and_only_the_output_is_written(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "inner.sh").write_text("touch inner")
    (tmp_path / "run.sh").write_text(f"""touch a; echo > b; : >> c; mkdir d; rm inner.sh
A=$(touch e) B=`touch f`; eval 'touch g'; bash -c 'touch h'; bash inner.sh; source inner.sh; source pipe
cat <(touch i) <<END > j
$(touch k)
END
trap 'touch l' EXIT; touch m & exec 3> n
{LAUNCH} | tee o
""")
    command = [
        "strace",
        "-f",
        "-e",
        "trace=%process,%file,%network",
        BIN / "mplan",
        "import",
        "run.sh",
        "-o",
        "out",
    ]
    trace = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, timeout=60, check=True
    ).stderr
    calls = re.findall(r"^(\w+)\((.*)", trace, re.MULTILINE)
    reading = {"access", "faccessat", "fstat", "getcwd", "lstat", "newfstatat", "readlink", "stat", "statx"}
    others = [
        (name, arguments)
        for name, arguments in calls
        if name not in reading | {"arch_prctl"} and not (name == "openat" and "O_RDONLY" in arguments)
    ]
    assert [name for name, _ in others] == ["execve", "openat", "rename", "exit_group"]
    assert re.search(r'"out\.\d+\.partial"', others[1][1])
    assert re.match(r'"out\.\d+\.partial", "out"', others[2][1])
    assert {path.name for path in tmp_path.iterdir()} == {"run.sh", "inner.sh", "pipe", "out"}


RUNAWAYS = {
    "loop": "while true; do :; done",
    "counting loop": "for ((i = 0; ; i++)); do A[i]=$i; done",
    "recursion": "f() { f; }; f",
    "branching recursion": "f() { (($1)) || return; f $(($1 - 1)); f $(($1 - 1)); }; f 40",
    "recursion in substitutions": "f() { echo $(f); }; f",
    "source": "source run.sh",
    "eval": "A='eval $A'; eval $A",
    "child shells": "bash run.sh",
    "arithmetic": "A=A+1; echo $((A))",
    "doubling text": "A=x; while :; do A=$A$A; done",
    "doubling array": 'A=(x); while :; do A+=("${A[@]}"); done',
    "doubling empty items": 'set -- ""; while :; do set -- "$@" "$@"; done',
    "range": "echo {1..99999999999}",
    "braces": "echo " + "{a,b}" * 50,
    "seq": "A=$(seq 1 99999999999)",
    "replacement": "A=aaaaaaaa; while :; do A=${A//a/$A}; done",
    "patterns": f"A={'a' * 20000}; echo ${{A//*a*a*b/}}",
    "nested substitutions": "$(" * 50000,
    "nested defaults": "echo " + "${A:-" * 50000,
    "nested brackets": "echo $((" + "(" * 50000 + "1" + ")" * 50000 + "))",
    "launches": "for ((i = 0; ; i++)); do python pretrain_gpt.py --seed $i; done",
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_script_is_stopped(name, tmp_path):
    assert re.search(
        r"run.sh:1:\d+: error: .*\[runaway-script\]", refusal(tmp_path, f"{RUNAWAYS[name]}\n{LAUNCH}")
    )


@pytest.mark.parametrize("options", [[], ["--words"], ["--drop", "xielu"]])
def test_secrets_reach_neither_output_nor_messages(options, tmp_path):
    script = f"""export WANDB_API_KEY=hush1 HF_TOKEN=hush2 NCCL_AUTH_KEY=hush3 NCCL_DEBUG=INFO
export NCCL_COPY=$HF_TOKEN; NAME=run-$WANDB_API_KEY
DB_PASSWORD=hush4 srun --export=ALL,NCCL_SECRET=hush5 --container-image docker://me:hush6@registry/image \\
  {LAUNCH} --xielu --save /out/$NAME/$MY_SECRET --wandb-exp-name $HF_TOKEN # hush7
"""
    result = import_text(tmp_path, script, "--env", "MY_SECRET=hush8", *options, status=0 if options else 1)
    assert "hush" not in result.stdout + result.stderr
    assert ("/out/run-${WANDB_API_KEY}/${MY_SECRET}" in result.stdout) == bool(options)


def test_a_secret_is_told_by_its_name(tmp_path):
    secrets = ["MYPASS", "DB_PW", "db_pass", "MYSQL_PWD", "GPG_PASSPHRASE", "DBPW"]
    others = ["BYPASS", "CACHE_BYPASS", "NUM_PASSES", "COMPASS", "PWR", "FORWARDPASS", "PASSAGES"]
    names = secrets + others
    script = f"""export {" ".join(f"{name}=x" for name in names)} OLD_PWD=/x PIN_PASSWORD=123456 NUM_PASS=2
python pretrain_gpt.py {" ".join(f"${name}" for name in names)} $OLD_PWD $PIN_PASSWORD $NUM_PASS $PWD
"""
    words = json.loads(import_text(tmp_path, script, "--words", "--env", "PWD=/here").stdout)
    hidden = [f"${{{name}}}" for name in secrets]
    assert words == [*hidden, *["x"] * len(others), "/x", "${PIN_PASSWORD}", "2", "/here"]
