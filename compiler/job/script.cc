#include "compiler/job/script.h"

#include <algorithm>
#include <set>
#include <vector>

#include "compiler/config/text.h"
#include "compiler/job/container.h"
#include "compiler/job/directives.h"
#include "compiler/job/restarts.h"
#include "compiler/job/shell.h"
#include "schema/phases.h"
#include "schema/rank.h"
#include "schema/secrets.h"
#include "support/error.h"
#include "support/shell_quote.h"

namespace mplan {
namespace {

using Words = std::vector<std::string>;

// mrun binds each rank to the cores beside its GPU. Slurm would deal them out to the sockets in turn.
constexpr std::string_view kSrun =
    R"(srun --kill-on-bad-exit=1 --distribution=block --cpu-bind=none --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}")";

constexpr std::string_view kFindMaster = R"sh(
# Slurm may order the tasks by its switches, so a step of the same shape says where rank 0 will be.
find_master() {{
  # shellcheck disable=SC2016
  first_node=$(${{1:+timeout --signal=KILL 60}} {}{} "$@" \
    /bin/sh -c '[ "$SLURM_PROCID" != 0 ] || echo "rank-0=$SLURMD_NODENAME"' | sed -n 's/.*rank-0=//p')
  if [[ -z $first_node ]]; then
    echo "srun did not say which node has task 0; check that nothing redirects its output, as SLURM_STDOUTMODE does" >&2
    return 1
  fi
  # A node's name in Slurm need not be one that resolves.
  MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  export MASTER_ADDR
}}
# shellcheck disable=SC2119
find_master
)sh";

constexpr std::string_view kDrawSecret = R"sh(
# The ranks prove this to each other. It travels only in their environment, and no trace may show it.
set +x
draw_secret() {
  MRUN_SECRET=$(od -An -v -tx1 -N32 /dev/urandom | tr -d ' \n')
  export MRUN_SECRET
}
draw_secret
)sh";

// It lies outside the run's folder, so that it outlives whatever befalls that.
constexpr std::string_view kNameResumeMark = R"sh(
# mrun keeps this file from a run's first checkpoint to its end, and meanwhile refuses to start from step 0.
MRUN_RESUME_MARK=$PWD/.mrun-resumes-$(printf %s {} | cksum | cut -d ' ' -f 1)
export MRUN_RESUME_MARK
)sh";

// A folder on a node's own disk must exist there before it can be mounted.
constexpr std::string_view kMakeFolders = R"sh(if ((${#made[@]} > 0)); then srun mkdir -p -- "${made[@]}"; fi
)sh";

// Slurm gives the end to its tasks only from 23.02 on.
constexpr std::string_view kFindEnd = R"sh(
# mrun saves and stops in time for this.
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e || true)
if [[ $end =~ ^[0-9]+$ ]]; then export MRUN_END_TIME=$end; else unset MRUN_END_TIME; fi
# It creates this file once it has saved.
export MRUN_SAVED_MARK=$PWD/.mrun-saved-$SLURM_JOB_ID
rm -f "$MRUN_SAVED_MARK"
)sh";

// Node 0 is this script's child, so the scheduler's signals reach it, and the other ranks end when
// rank 0 does. Commands go to ssh as input, so that the login shell does not parse them.
constexpr std::string_view kStartOverSsh = R"sh(
"${command[@]}" --local --node-rank 0 --master "${nodes[0]}" &
children=("$!")
for ((node = 1; node < node_count; node++)); do
  ssh -o BatchMode=yes "${nodes[node]}" bash < <(
    for name in "${passed_on[@]}"; do
      if [[ -v $name ]]; then printf 'export %s=%q\n' "$name" "${!name}"; fi
    done
    printf 'cd %q && ' "$PWD"
    for folder in ${made[@]+"${made[@]}"}; do printf 'mkdir -p -- %q && ' "$folder"; done
    printf 'exec '
    printf '%q ' "${command[@]}" --local --node-rank "$node" --master "${nodes[0]}"
  ) &
  children+=("$!")
done

# After one node has failed, the others get a few seconds to say why.
trap 'jobs -p | xargs -r kill 2>/dev/null || true' EXIT
while [[ -n $(jobs -rp) ]]; do
  sleep 1
  for child in "${children[@]}"; do
    kill -0 "$child" 2>/dev/null || wait "$child" || {
      status=$?
      sleep 3
      exit $((status == stopped_early ? status : 1))
    }
  done
done
for child in "${children[@]}"; do wait "$child"; done
)sh";

// An image's own variables win over exported ones, and a value on the command line would show in `ps` and in
// Slurm's accounting. So each enters a container under a second name, and gets its own back inside.
constexpr std::string_view kSecondName = "MRUN_SET_";

// Its name goes into the script unquoted.
void CheckVariable(const std::string& assignment) {
  const std::string name = VariableName(assignment);
  if (name.empty() || !std::ranges::all_of(name, IsNameCharacter))
    throw Error("the plan's `job.environment` holds an item that is not NAME=value");
  if (IsMasked(assignment))
    throw Error("this copy of a plan lacks the value of `{}`; give the plan itself, or its config", name);
}

std::string Array(std::string_view name, const Words& lines) {
  return fmt::format("\n{}=(\n  {}\n)\n", name, fmt::join(lines, "\n  "));
}

// A plan's first bytes hold the hash that mrun checks the rest against.
std::string NamePlan(const PlanCopy& copy, const std::string& command) {
  constexpr size_t kHeadBytes = 24;
  std::string head;
  for (const char byte : copy.bytes.substr(0, kHeadBytes))
    head += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return fmt::format(R"sh(
# This job's own copy of its plan, which compiling again does not touch.
plan={}
if [[ $(od -An -v -tx1 -N{} "$plan" | tr -d ' \n') != {} ]]; then
  echo "$plan is missing, or is not the plan that this script was written for; run 'mplan {}' again" >&2
  exit 1
fi
)sh",
                     ShellQuote(copy.path.string()), kHeadBytes, head, command);
}

std::string Exports(const pb::Job& job) {
  std::string text =
      "\n# CUDA then numbers the GPUs as the scheduler does.\nexport CUDA_DEVICE_ORDER=PCI_BUS_ID\n";
  for (const std::string& assignment : job.environment()) {
    text += fmt::format("export {}\n", ShellQuote(assignment));
    if (HasContainer(job))
      text += fmt::format("export {0}{1}=\"${1}\"\n", kSecondName, VariableName(assignment));
  }
  return text;
}

// What each task runs, one line of words after another.
Words Command(const pb::Job& job, const ScriptOptions& options) {
  Words lines = EnterContainer(job, options);
  if (HasContainer(job) && !job.environment().empty()) {
    std::string exports;
    for (const std::string& assignment : job.environment()) {
      const std::string name = VariableName(assignment);
      // The container's own holds the GPU's driver.
      const std::string_view kept = name == "LD_LIBRARY_PATH" ? "${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" : "";
      exports += fmt::format(R"( {1}="${0}{1}{2}")", kSecondName, name, kept);
    }
    lines.push_back(fmt::format(R"(sh -c 'export{} && exec "$@"' sh)", exports));
  }
  lines.push_back(fmt::format(R"({} "$plan" --device {} "$@")", ShellQuote(options.mrun),
                              options.no_gpus ? "cpu" : "cuda"));
  return lines;
}

// What follows the user's variables, since paths may use them.
std::string Preparations(const pb::Plan& plan, const ScriptOptions& options) {
  std::string text = Exports(plan.job()) + std::string(kDrawSecret) + PrepareContainer(plan, options);
  if (const std::string& folder = plan.checkpointing().dir(); !folder.empty())
    text += fmt::format(kNameResumeMark, LenientShellPath(folder));
  return text;
}

std::string SlurmBody(const pb::Plan& plan, const ScriptOptions& options) {
  const bool saves = !plan.checkpointing().dir().empty();
  const bool has_nodes = NodeCount(plan) > 1;
  std::string text =
      "\n# Left over from the shell that submitted the job, these would mislead the ranks.\n"
      "unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT\n"
      "# And srun would refuse these beside the job's own request for memory.\n"
      "unset SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU\n"
      "# After `sbatch --export=NONE`, srun would not pass on what this script exports.\n"
      "export SLURM_EXPORT_ENV=ALL\n";
  if (saves) text += ChooseNodes(plan);
  if (has_nodes) text += fmt::format(kFindMaster, kSrun, Placement(plan));
  if (saves) text += kFindEnd;
  text += Preparations(plan, options);
  if ((has_nodes || plan.job().spare_nodes() > 0) && HasContainer(plan.job())) text += kMakeFolders;
  return text + Array("command", Command(plan.job(), options)) +
         (saves ? RunAndRestart(plan, kSrun) : fmt::format("{} \"${{command[@]}}\"\n", kSrun));
}

// PBS and Cobalt do not say when a job ends.
std::string EndOfLimit(const pb::Plan& plan) {
  if (plan.checkpointing().dir().empty() || LimitSeconds(plan.job().time_limit()) == 0) return "";
  return fmt::format(
      "\n# mrun saves and stops in time for this.\nexport MRUN_END_TIME=$(($(date +%s) + {}))\n",
      LimitSeconds(plan.job().time_limit()));
}

// ssh carries no variables by itself.
Words PassedOn(const pb::Plan& plan) {
  std::set<std::string> names = PathVariables(plan.logging().tensorboard_dir());
  names.merge(PathVariables(plan.checkpointing().dir()));
  names.merge(PathVariables(plan.checkpointing().init_from()));
  names.merge(PathVariables(plan.checkpointing().branch_from()));
  for (const pb::Plan* phase : PhasesOf(plan)) names.merge(PathVariables(phase->data().cache_dir()));
  names.merge(PathVariables(plan.capture().dir()));
  names.merge(PathVariables(plan.capture().spool_dir()));
  for (const std::string& path : DatasetPaths(plan)) names.merge(PathVariables(path));
  for (const std::string& assignment : plan.job().environment()) {
    names.insert(VariableName(assignment));
    if (HasContainer(plan.job())) names.insert(std::string(kSecondName) + VariableName(assignment));
  }
  Words lines = {"PATH LD_LIBRARY_PATH CUDA_DEVICE_ORDER MASTER_PORT MRUN_JOB_ID MRUN_SECRET MPLAN_CACHE",
                 R"("${!NCCL_@}" "${!GLOO_@}" "${!FI_@}" "${!UCX_@}")"};
  if (!names.empty()) lines.push_back(fmt::format("{}", fmt::join(names, " ")));
  return lines;
}

std::string SshBody(const pb::Plan& plan, const ScriptOptions& options) {
  if (plan.job().container_runtime() == "pyxis") {
    throw Error(
        "Pyxis is a Slurm plugin; with --scheduler {}, set `job.container_runtime` to \"apptainer\" or "
        "\"none\"",
        options.scheduler);
  }
  if (plan.job().spare_nodes() > 0) {
    throw Error("only a Slurm job can use `job.spare_nodes`; with --scheduler {}, leave that out",
                options.scheduler);
  }
  const bool is_pbs = options.scheduler == "pbs";
  const std::string nodes =
      fmt::format(R"sh({}export MRUN_JOB_ID=${}

node_count={}
mapfile -t nodes < <(awk '!seen[$0]++' "${}")
if ((${{#nodes[@]}} != node_count)); then
  echo "the plan is for $node_count nodes, but this job has ${{#nodes[@]}}" >&2
  exit 1
fi
)sh",
                  is_pbs ? "cd \"$PBS_O_WORKDIR\"\n" : "", is_pbs ? "PBS_JOBID" : "COBALT_JOBID",
                  NodeCount(plan), is_pbs ? "PBS_NODEFILE" : "COBALT_NODEFILE");
  return nodes + EndOfLimit(plan) + Preparations(plan, options) +
         Array("command", Command(plan.job(), options)) + Array("passed_on", PassedOn(plan)) +
         fmt::format("\nstopped_early={}", kExitResumable) + std::string(kStartOverSsh);
}

std::string Opening(const pb::Plan& plan, const ScriptOptions& options) {
  if (!options.runs_unscheduled || options.scheduler != "slurm") return options.preamble;
  return fmt::format(
      "{}\n# Outside Slurm, all ranks run on this machine, in no container.\nif [[ ! -v SLURM_JOB_ID ]]; "
      "then{}"
      "exec {} \"$plan\" --device {} --local \"$@\"\nfi\n",
      options.preamble, Exports(plan.job()), ShellQuote(options.mrun), options.no_gpus ? "cpu" : "cuda");
}

}  // namespace

std::string JobScript(const pb::Plan& plan, const ScriptOptions& options) {
  for (const std::string& assignment : plan.job().environment()) CheckVariable(assignment);
  const int64_t limit = LimitSeconds(plan.job().time_limit());
  if (limit > 0 && plan.checkpointing().margin_seconds() >= static_cast<double>(limit)) {
    throw Error(
        "`checkpoint.margin_seconds` ({}) leaves nothing of `job.time_limit` ({} s), so each job would stop "
        "after one step",
        plan.checkpointing().margin_seconds(), limit);
  }
  return fmt::format(
      "#!/bin/bash\n{}\n# Written by `mplan {}`. Its arguments go to mrun.\nset -euo "
      "pipefail\n{}{}",
      Directives(plan, options), options.command,
      NamePlan(options.plan, options.command) + Opening(plan, options),
      options.scheduler == "slurm" ? SlurmBody(plan, options) : SshBody(plan, options));
}

}  // namespace mplan
