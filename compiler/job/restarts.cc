#include "compiler/job/restarts.h"

#include <fmt/format.h>

#include "compiler/job/directives.h"
#include "schema/rank.h"
#include "support/error.h"

namespace mplan {
namespace {

constexpr std::string_view kListNodes = R"sh(
# The job's nodes that answer, the least suspect first.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
node_count={}
)sh";

constexpr std::string_view kLeaveSparesOut = R"sh(leave_spares_out() {{
  placement=(--nodes="$node_count" --ntasks={} --nodelist="$(IFS=, && echo "${{nodes[*]:0:node_count}}")")
}}
leave_spares_out
)sh";

// A shell runs no trap while a command is in the foreground, and `wait` returns after each.
constexpr std::string_view kRunRanks = R"sh(
# The ranks say here what went wrong, and how far they got.
export MRUN_FAULT_FILE=$PWD/.mrun-fault-$SLURM_JOB_ID MRUN_PROGRESS_FILE=$PWD/.mrun-progress-$SLURM_JOB_ID
trap 'rm -f "$MRUN_SAVED_MARK" "$MRUN_FAULT_FILE" "$MRUN_PROGRESS_FILE"' EXIT
true >"$MRUN_PROGRESS_FILE" || true
step=
stopping=false
trap 'stopping=true; kill -USR1 "$step" 2>/dev/null || true' USR1 USR2
# Slurm itself is ending the job, as after scancel. The ranks have been told, and get time to save.
ending=false
trap 'ending=true' TERM

run_ranks() {{
  true >"$MRUN_FAULT_FILE" || true
  {} "$@" "${{command[@]}}" &
  step=$!
  # For the tasks of a lost node, srun would wait until Slurm gives that node up.
  {{
    until grep -qs . "$MRUN_FAULT_FILE"; do sleep 1; done
    for _ in {{1..15}}; do sleep 1; done
    kill -KILL "$step"
  }} 2>/dev/null &
  local watcher=$!
  while kill -0 "$step" 2>/dev/null; do wait "$step" 2>/dev/null || true; done
  status=0
  wait "$step" || status=$?
  disown "$watcher" 2>/dev/null || true
  kill -KILL "$watcher" 2>/dev/null || true
}}
)sh";

constexpr std::string_view kCheckNodes = R"sh(
answer() {
  timeout --signal=KILL 20 srun --overlap --nodes=$# --ntasks=$# --ntasks-per-node=1 --input=none \
    --nodelist="$(IFS=, && echo "$*")" true >/dev/null
}

# Drops the nodes that do not answer, and puts the given one last.
check_nodes() {
  local node silent='' trusted=() suspect=()
  if ! answer "${nodes[@]}"; then
    # shellcheck disable=SC2016
    silent=$(export -f answer && printf '%s\n' "${nodes[@]}" | xargs -n 1 -P 64 bash -c 'answer "$1" 2>/dev/null || echo "$1"' bash)
  fi
  for node in "${nodes[@]}"; do
    if grep -qxF -- "$node" <<<"$silent"; then
      echo "job: $node does not answer, and is left out" >&2
    elif [[ $node == "$1" ]]; then
      suspect=("$node")
    else
      trusted+=("$node")
    fi
  done
  nodes=(${trusted[@]+"${trusted[@]}"} ${suspect[@]+"${suspect[@]}"})
}
)sh";

// It follows the rules of runtime/launch/restarts.cc, and reads the files of runtime/launch/faults.h. A step
// whose node is lost may not have ended for Slurm, so the next must be allowed to overlap it.
constexpr std::string_view kRestart = R"sh(
requeue=false
last_fault='' last_saved=0 last_reached=0 restarts=0
run_ranks
# 2, 126 and 127 say that mrun's command line is wrong.
while ! $ending && [[ " 0 2 {resumable} 126 127 " != *" $status "* ]]; do
  read -r kind rank node 2>/dev/null <"$MRUN_FAULT_FILE" || kind=died rank=- node=-
  read -r saved reached _ 2>/dev/null <"$MRUN_PROGRESS_FILE" || saved=0 reached=0
  if [[ $rank == 0 ]]; then node=${{first_node:-${{nodes[0]}}}}; fi
  # Of a rank that never came, only its number is known.
  if [[ $node == - && $rank != - ]]; then
    node=$(printf '%s\n' "${{nodes[@]:0:node_count}}" | sort -V | sed -n "$((rank / {per_node} + 1))p")
  fi
  if ((saved > last_saved)); then restarts=0; fi
  if [[ $kind == error ]] || ((++restarts > {most})); then break; fi

  answered=${{#nodes[@]}}
  check_nodes "$node"
  if ((${{#nodes[@]}} == 0)); then
    echo "job: srun starts nothing, not even on this node, so there is no restart" >&2
    break
  elif ((${{#nodes[@]}} < node_count)); then
    echo "job: too few nodes are left, so it goes back into the queue; see job.spare_nodes" >&2
    requeue=true
    break
  fi
  fault="$kind $rank $node"
  if [[ $fault == "$last_fault" ]] && ((saved <= last_saved && reached <= last_reached && ${{#nodes[@]}} == answered)); then
    echo "job: the same fault has come twice in a row without progress, so the job ends" >&2
    # Other nodes may not have that GPU or link.
    if [[ $kind == hardware ]]; then break; fi
    exit "$status"
  fi
  last_fault=$fault last_saved=$saved last_reached=$reached
  if $stopping; then requeue=true; fi
  if $ending || $stopping; then break; fi
{prepare}  run_ranks --overlap
done

# The run has stopped early, or has failed after it got further than the job before.
if $requeue || ((status == {resumable})) || [[ $status != 0 && -e $MRUN_SAVED_MARK ]]; then
  if ! $ending || [[ $(scontrol show job "$SLURM_JOB_ID") == *Reason=TimeLimit* ]]; then
    rm -f "$MRUN_SAVED_MARK" "$MRUN_FAULT_FILE" "$MRUN_PROGRESS_FILE"
    for pause in 5 20 0; do
      if scontrol requeue "$SLURM_JOB_ID"; then break; fi
      sleep "$pause"
    done
  fi
fi
exit "$status"
)sh";

}  // namespace

std::string ChooseNodes(const pb::Plan& plan) {
  return fmt::format(kListNodes, NodeCount(plan)) +
         (plan.job().spare_nodes() > 0 ? fmt::format(kLeaveSparesOut, WorldSize(plan)) : "");
}

std::string_view Placement(const pb::Plan& plan) {
  return plan.job().spare_nodes() > 0 ? R"( "${placement[@]}")" : "";
}

std::string RunAndRestart(const pb::Plan& plan, std::string_view srun) {
  std::string prepare = "  draw_secret\n";
  if (plan.job().spare_nodes() == 0) {
    prepare += "  echo \"job: the ranks start again\" >&2\n";
  } else {
    prepare += "  leave_spares_out\n  echo \"job: the ranks start again, on ${placement[2]#*=}\" >&2\n";
    if (NodeCount(plan) > 1)
      prepare +=
          "  if ! find_master --overlap; then\n    echo hardware - - >\"$MRUN_FAULT_FILE\" || true\n    "
          "continue\n  fi\n";
  }
  return fmt::format(kRunRanks, fmt::format("{}{}", srun, Placement(plan))) + std::string(kCheckNodes) +
         fmt::format(kRestart, fmt::arg("resumable", kExitResumable), fmt::arg("most", plan.job().restarts()),
                     fmt::arg("per_node", plan.placement().gpus_per_node()), fmt::arg("prepare", prepare));
}

}  // namespace mplan
