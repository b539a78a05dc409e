"""The words that `mplan import` works out, against those that bash passes to a stand-in program."""

import json
import shutil
import subprocess

import pytest

from support.importing import import_text

BASH = shutil.which("bash")

LAUNCHER = r"""
while (($#)); do
  case $1 in
    bash | sh | *.sh) exec "$@" ;;
    *pretrain_gpt.py) shift; printf '%s\0' "$@" >"$RECORD"; exit ;;
  esac
  shift
done
"""

# These are all the programs that a script can find.
STAND_INS = {
    **dict.fromkeys(
        ["python", "torchrun", "srun", "mpirun", "deepspeed", "apptainer", "numactl", "launch.sh"], LAUNCHER
    ),
    **dict.fromkeys(["rm", "ssh", "wget", "scancel", "sbatch", "module", "mkdir", "tee", "cp"], ":"),
    "expr": f'exec {shutil.which("expr")} "$@"',
    "hostname": "echo node1",
    "dirname": '[[ $1 == */* ]] && echo "${1%/*}" || echo .',
    "basename": 'name=${1##*/}; echo "${name%"$2"}"',
    "seq": "for ((i = $1; i <= $2; i++)); do echo $i; done",
    "cat": 'IFS= read -rd "" text; printf %s "$text"',
}

FILES = {
    "conf/model.sh": 'LAYERS=${1:-12}\nHERE=$(dirname "${BASH_SOURCE[0]}")\nreturn\nLAYERS=0\n',
    "inner.sh": 'python pretrain_gpt.py --from "$1" --seen "$SEEN" --hidden "$HIDDEN" --count $#\n',
}

ARGUMENTS = ["one", "two words", "3", "4", "5", "6", "7", "8", "9", "ten"]

SCRIPTS = {
    "variables": r"""
A=1 B=$A; C="${A}x $B"; EMPTY=
export D=$C E='$A'
python pretrain_gpt.py --a $A ${B}0 $C "$D" $E $EMPTY "$EMPTY" '' a\ b \$A "\$A \x \" \\" \
  a#b $ $'t\tb\x41' ~/x
""",
    "continuations": 'python \\\n  pretrain_gpt.py --a\\\nb "c \\\n d" \\\n  `# why` \\\n  --e 1 \\\n',
    "conditions": r"""
SIZE=13; MODE=fp8-hybrid
if [ $SIZE -lt 10 ]; then A=small; elif [ "$SIZE" = 13 -a -n "$MODE" ]; then A=middle; else A=large; fi
if [[ $MODE == fp8* && ! ( $SIZE -ge 20 || -z $MODE ) ]]
then B=yes
fi
[[ $MODE == "fp8*" ]] && C=pattern || C=text
if test "$MODE" != x; then D=1; fi; ! [ a \< b ]; E=$?
[[ $MODE =~ hyb ]] && F=found
(( SIZE > 12 )) && G=more
python pretrain_gpt.py --a $A $B $C $D $E $F $G
""",
    "tests of unset variables": r"""
EMPTY=
[ -n $EMPTY ] && R+=(empty); [ -n "$NONE" ] && R+=(quoted); [[ -n $NONE ]] && R+=(extended)
[ -n $NONE ] && R+=(n); [ -z $NONE ] && R+=(z); [ ! -n $NONE ] && R+=(not); test -f $NONE && R+=(f)
[ $NONE != x ] && R+=(differs); [ "$NONE" != x ] && R+=(quoted-differs); [ $NONE ] && R+=(alone)
[ -n $NONE -a -n $OTHER ] && R+=(both); [ -z $NONE -o -z $OTHER ] && R+=(either)
[ -n ${11} ] && R+=(argument)
python pretrain_gpt.py --a ${R[@]}
""",
    "lists that start unset": r"""
for i in 1 2; do A="$A 0.5 /d/p_$i"; B="${B}0.5 /d/p_$i "; export C="$C /d/p_$i"; D=("${D[@]}" 0.5 p_$i); done
python pretrain_gpt.py --a $A --b $B --c $C --d "${D[@]}" --e "$A"
""",
    "nocasematch": r"""
M=7B-Chat; shopt -s nocasematch
case $M in 7b-*) A=small ;; *) A=large ;; esac
[[ $M == 7[a-c]-CHAT ]] && B=1; [[ $M =~ chat ]] && B+=2; [ $M = 7b-chat ] && B+=3; [[ $M == 7[!b]* ]] && B+=4
shopt -q nocasematch && B+=5; C="${M/chat/x} ${M%chat}"; D=$(bash -c '[[ a == A ]] && echo yes || echo no')
shopt -u nocasematch; [[ $M == 7b* ]] && B+=6
python pretrain_gpt.py --a $A $B $C $D
""",
    "readonly": r"""
readonly A=1; declare -r B=2; C=3; readonly C; export C; readonly L=(x y); R=
A=9; R+=same-line
if true; then
  B=9
  R+=same-command
fi
set_a() { A=9; R+=in-function; }
set_a; R+=after-call
export A=9 D=4 || R+=e; readonly A=9 || R+=r; unset A || R+=u; read A <<< 9 || R+=i; printf -v A 9; ((A = 9))
for A in 9; do R+=loop; done
L+=(z)
own() { local -r E=5; local A=9; R+=$A$E; }; own; E=6
F=$(bash -c 'C=7; echo $C')
A=9 python pretrain_gpt.py --a $A $B $C $D $E $F ${L[@]} $R
""",
    "counted arguments": r"""
count() { R+=" $#"; }
count "$(hostname)" b; count $(echo a b c); set -- "$(hostname)" b; R+=" $# $2"
python pretrain_gpt.py --a $R
""",
    "substitution": r"""
ROOT=$(pwd); NAME=`basename /a/b/run.json .json`; HOST=$(hostname)
UP="$(dirname "$(dirname "$ROOT/x/y")")"
CONF=$(cd conf >/dev/null && pwd)
printf -v STEP '%s-%04d' step 7
python pretrain_gpt.py --a $ROOT $NAME "$UP" $CONF $(echo "a  b") "$(echo "a  b")" $STEP $(printf '%s\n' p q)
""",
    "expr": r"""
A=$(expr 7 \* \( 3 + 2 \) / 4 - 10); B=`expr 7 % 4`; C=$(expr 2 - 2) || D=zero
python pretrain_gpt.py --a $A $B $C $D
""",
    "arithmetic": r"""
H=1024; N=3; SUM="N + 1"; i=5; LIST=(4 8)
let 'L = N * 2' M=L+1; ((i += 2, i++)); declare -i K=2*N; K+=1
python pretrain_gpt.py --a $((4*H)) $(( $H * 8 / 3 / 64 * 64 )) $((-7 / 2)) $((-7 % 3)) \
  $((2**3**2)) $((-2**2)) \
  $((N > 2 ? H : 1 / 0)) $((SUM * 2)) $((0x10 + 010 + 2#11)) $((9223372036854775807 + 1)) \
  $((1 << 40 | 5 & ~1)) \
  $((0 && 1 / 0)) $((N == 3 || 0)) $((N <= 3)) $((N != 3)) $[N+1] $L $M $i $((--i)) $K $((LIST[1] - (N - 1)))
""",
    "arrays": r"""
declare -a A=(
  --one 1   # a comment (with brackets)
  # --two 2
  "--fp8-format hybrid" \
  --split "'99,1,0'"
)
A+=(--more "x y"); B=("${A[@]}"); B[1]=changed; unset 'B[0]'; NONE=()
C=(p q r); C="text"
declare -A SIZES=([7b]=32 ["13b"]=40); SIZES[70b]=80; KEY=13b
python pretrain_gpt.py ${A[@]} "${B[@]}" "${A[*]}" "${NONE[@]}" "<${C[@]}>" $C ${#A[@]} ${A[-1]} \
  "${A[@]:1:2}" \
  ${SIZES[$KEY]} ${SIZES[70b]} ${SIZES[none]:-0} ${!C[@]} "${C[@]/q/z}" "a "${C[@]}" b"
""",
    "strings split later": r"""
OPTIONS="
    --a 1
    --name 'two words' \
    --split \"9,1\"
"
OPTIONS+=" --b 2"; OPTIONS="$OPTIONS --c"
COMMAND="python pretrain_gpt.py $OPTIONS"
$COMMAND
""",
    "eval": r"""
OPTIONS="--name 'two words' --later \$LATE"; LATE=7; eval "N$LATE=8"
eval python pretrain_gpt.py $OPTIONS $N7 2>&1 | tee log.txt
""",
    "separators": r"""
LIST="a, b,,c"; IFS=, read -ra PARTS <<< "$LIST"
OLD=$IFS; IFS=", "; SPLIT=($LIST); JOINED="${SPLIT[*]}"; IFS=$OLD
python pretrain_gpt.py --a "${PARTS[@]}" "${SPLIT[@]}" "$JOINED" $LIST
""",
    "positional": r"""
FIRST=$1; TENTH=${10}; NOT_TENTH=$10; COUNT=$#; shift
python pretrain_gpt.py --a $FIRST $TENTH $NOT_TENTH $COUNT "$1" ${11:-none} "$@" $* "${@:8}"
""",
    "option loop": r"""
set -euo pipefail; set -- --size 7 --fast --name=x
while [[ $# -gt 0 ]]; do
  case "$1" in
    -s | --size) SIZE=$2; shift 2 ;;
    --name=*) NAME=${1#*=}; shift ;;
    (--f[a-c]s?) FAST=1; shift
      ;;
    *) exit 1
  esac
done
python pretrain_gpt.py --a $SIZE $NAME $FAST
""",
    "guards": r"""
[ $# -ge 1 ] || { echo "usage: python pretrain_gpt.py --help"; exit 1; }
if [ ! -f inner.sh ]; then echo missing >&2; exit 2; fi
if [ -z "$JOB_NUMBER" ]; then MODE=here; else sbatch "$0"; exit; fi
rm -f old.log; wget x; ssh a b; scancel 1; cp pretrain_gpt.py copy; module load x
python pretrain_gpt.py --a $MODE
exit
this is ( not shell
""",
    "defaults": r"""
EMPTY=; SET=1; : "${GIVEN:=5}" ${FRESH:="a b"}; NAME=SET
python pretrain_gpt.py --a ${NONE:-d} ${EMPTY:-d} "${EMPTY-d}" ${SET:+--on} ${NONE:+--off} $GIVEN $FRESH \
  ${NONE:-"x y"} ${NONE:-x y} "${NONE:-'q'}" ${NONE:-${SET}0} ${SET:?needed} ${!NAME} "${NONE:-}"
""",
    "edits": r"""
N=2_000_000; FILE=/a/b/model.v1.json; MODE=Bf16
python pretrain_gpt.py --a 2_000 ${N//_} $((${N//_/} / 4)) ${N/_/-} ${FILE%%.*} ${FILE%.*} \
  ${FILE##*/} ${FILE#*/} \
  ${FILE/#\/a/x} ${FILE/%json/y} ${FILE//[ab]/z} ${#FILE} ${FILE:3:4} ${FILE: -4} ${FILE:1:-5} \
  ${MODE^^} ${MODE,,} ${MODE,}
""",
    "loops": r"""
for i in {1..3} x{a,b}y {08..10}; do BLEND+=" 0.5 part$i"; done
for ((i = 0; i < 9; i++)); do ((i == 1)) && continue; [ $i = 4 ] && break; STEPS+=($i); done
n=0; until [ $n -ge 3 ]; do n=$((n + 1)); done
for a in $(seq 1 3); do for b in 1 2; do PAIRS+=$a$b; [ $a = 2 ] && break 2; done; done
for word; do LAST=$word; done
python pretrain_gpt.py --a $BLEND ${STEPS[@]} $n $PAIRS $LAST {} {x} "{a,b}" {a,{b,c}}d
""",
    "functions": r"""
X=outer
twice() { local X=$1; echo $((X * 2)); }
function add { ARGS+=("$@"); [ $# -gt 1 ] || return 1; X=$X!; }
launch()
{
  ( X=lost )
  python pretrain_gpt.py "${ARGS[@]}" "$@" $X
}
add --a $(twice 4); add --b || add --failed; X=lent launch --c
""",
    "here-documents": r"""
N=4
cat <<EOF > config.json
{ "python pretrain_gpt.py --not this": $N }
EOF
A=$(cat <<-END
	--a $N "q" \
	--b
	END
)
read -r -d '' B <<'END'
  --c $N
END
python pretrain_gpt.py $A $B
""",
    "source": r"""
source conf/model.sh 24; FIRST=$LAYERS
. "$(dirname "$0")/conf/model.sh"
python pretrain_gpt.py --a $FIRST $LAYERS $(basename $HERE)
""",
    "bash -c": r"""
export SEEN=1; HIDDEN=2; ARGS=(--a "b c")
srun hostname
srun -l --container-image x.sqsh \
  bash -c "cd /; numactl -l python -u pretrain_gpt.py ${ARGS[@]} '$HIDDEN x' \$SEEN \$HIDDEN \$1" _ arg
""",
    "sh -c": r"""
A=1; apptainer exec --nv x.sif sh -c 'python pretrain_gpt.py --a '$A' "b c"' |& tee log
""",
    "shell on input": "N=2\nsrun bash <<END\nM=3\npython pretrain_gpt.py --a $N \\$M\nEND\n",
    "inner script": 'export SEEN=1; HIDDEN=2\nsrun bash inner.sh "a b" c\n',
    "torchrun": "torchrun --nnodes=2 --nproc_per_node 8 /m/pretrain_gpt.py --a=1 >log 2>&1 &\nwait\n",
    "mpirun": "#PBS -l select=2\n#COBALT -n 2\ntime mpirun -np 8 launch.sh python pretrain_gpt.py --a",
    "deepspeed": "A=1 deepspeed --num_gpus 2 pretrain_gpt.py --deepspeed_config c.json && echo done",
}


def words_from_bash(folder):
    programs = folder / "bin"
    programs.mkdir()
    for name, code in STAND_INS.items():
        (programs / name).write_text(f"#!{BASH}\n{code}\n")
        (programs / name).chmod(0o755)
    for name in ("bash", "sh"):
        (programs / name).symlink_to(BASH)
    environment = {"PATH": str(programs), "RECORD": str(folder / "record"), "HOME": "/home/me", "GIVEN": "9"}
    subprocess.run([BASH, "run.sh", *ARGUMENTS], cwd=folder, env=environment, check=True, timeout=60)
    return (folder / "record").read_text().split("\0")[:-1]


@pytest.mark.parametrize("name", SCRIPTS)
def test_words_equal_those_of_bash(name, tmp_path):
    for path, text in FILES.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    environment = ["--env", f"PWD={tmp_path}", "--env", "HOME=/home/me", "--env", "GIVEN=9"]
    result = import_text(tmp_path, SCRIPTS[name], *ARGUMENTS, "--words", *environment)
    assert json.loads(result.stdout) == words_from_bash(tmp_path)
