#include "compiler/job/script.h"

#include <algorithm>
#include <set>
#include <vector>

#include "compiler/config/text.h"
#include "compiler/job/directives.h"
#include "compiler/job/shell.h"
#include "schema/error.h"
#include "schema/rank.h"
#include "schema/secrets.h"
#include "schema/shell_quote.h"

namespace mplan {
namespace {

using Words = std::vector<std::string>;

constexpr std::string_view kFindMaster = R"sh(
# A node's name in Slurm need not be one that resolves.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MASTER_ADDR=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
export MASTER_ADDR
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

// A shell runs no trap while a command is in the foreground, and `wait` returns after each.
constexpr std::string_view kRequeue = R"sh( &
step=$!
trap 'kill -USR1 "$step" 2>/dev/null || true' USR1 USR2
# Slurm itself is ending the job, as after scancel. The ranks have been told, and get time to save.
ending=false
trap 'ending=true' TERM
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# The run has stopped early, or has failed after it got further than the job before.
if ((status == {})) || [[ $status != 0 && -e $MRUN_SAVED_MARK ]]; then
  if ! $ending || [[ $(scontrol show job "$SLURM_JOB_ID") == *Reason=TimeLimit* ]]; then
    rm -f "$MRUN_SAVED_MARK"
    for pause in 5 20 0; do
      if scontrol requeue "$SLURM_JOB_ID"; then break; fi
      sleep "$pause"
    done
  fi
fi
rm -f "$MRUN_SAVED_MARK"
exit "$status")sh";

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
    printf 'cd %q && exec ' "$PWD"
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

int Nodes(const pb::Plan& plan) {
  return WorldSize(plan) / static_cast<int>(plan.placement().gpus_per_node());
}

bool HasContainer(const pb::Job& job) {
  return job.container_runtime() == "pyxis" || job.container_runtime() == "apptainer";
}

// An image's own variables win over exported ones, and a value on the command line would show in `ps` and in
// Slurm's accounting. So each enters a container under a second name, and gets its own back inside.
constexpr std::string_view kSecondName = "MRUN_SET_";

// Its name goes into the script unquoted.
void CheckVariable(const std::string& assignment) {
  const std::string name = VariableName(assignment);
  if (name.empty() ||
      !std::ranges::all_of(name, [](char c) { return IsLetter(c) || IsDigit(c) || c == '_'; }))
    throw Error("the plan's `job.environment` holds an item that is not NAME=value");
  if (IsMasked(assignment))
    throw Error("this copy of a plan lacks the value of `{}`; give the plan itself, or its config", name);
}

std::string Array(std::string_view name, const Words& lines) {
  return fmt::format("\n{}=(\n  {}\n)\n", name, fmt::join(lines, "\n  "));
}

// A plan's first bytes hold the hash that mrun checks the rest against.
std::string NamePlan(const PlanCopy& copy) {
  constexpr size_t kHeadBytes = 24;
  std::string head;
  for (const char byte : copy.bytes.substr(0, kHeadBytes))
    head += fmt::format("{:02x}", static_cast<uint8_t>(byte));
  return fmt::format(R"sh(
# This job's own copy of its plan, which compiling again does not touch.
plan={}
if [[ $(od -An -v -tx1 -N{} "$plan" | tr -d ' \n') != {} ]]; then
  echo "$plan is missing, or is not the plan that this script was written for; run 'mplan sbatch' again" >&2
  exit 1
fi
)sh",
                     ShellQuote(copy.path.string()), kHeadBytes, head);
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

// The working folder and the plan come first, so that the user's mounts can cover them.
Words Mounts(const pb::Job& job, const ScriptOptions& options) {
  const auto require_no_comma = [](const std::string& path) {
    if (path.find(',') != std::string::npos)
      throw Error("a container cannot mount `{}`, because of its comma", path);
  };
  const std::string plan = options.plan.path;
  require_no_comma(plan);
  if (plan.find(':') != std::string::npos)
    throw Error("a container cannot mount `{}`, because of its colon", plan);
  Words mounts = {R"("$PWD:$PWD")", R"("$plan:$plan")"};
  for (const std::string& mount : job.container_mounts()) {
    require_no_comma(mount);
    const std::string word = ShellPath(mount);
    mounts.push_back(mount.find(':') == std::string::npos ? word + ":" + word : word);
  }
  return mounts;
}

// What each task runs, one line of words after another.
Words Command(const pb::Job& job, const ScriptOptions& options) {
  Words lines;
  if (job.container_runtime() == "pyxis") {
    lines = {"--container-image=" + ShellPath(job.container_image()),
             fmt::format("--container-mounts={}", fmt::join(Mounts(job, options), ",")),
             R"(--container-workdir="$PWD")"};
  } else if (job.container_runtime() == "apptainer") {
    lines = {fmt::format(R"(apptainer exec{} --pwd "$PWD")", options.no_gpus ? "" : " --nv")};
    for (const std::string& mount : Mounts(job, options)) lines.push_back("--bind " + mount);
    lines.push_back(ShellPath(job.container_image()));
  }
  if (HasContainer(job) && !job.environment().empty()) {
    std::string exports;
    for (const std::string& assignment : job.environment())
      exports += fmt::format(R"( {1}="${0}{1}")", kSecondName, VariableName(assignment));
    lines.push_back(fmt::format(R"(sh -c 'export{} && exec "$@"' sh)", exports));
  }
  lines.push_back(fmt::format(R"({} "$plan" --device {} "$@")", ShellQuote(options.mrun),
                              options.no_gpus ? "cpu" : "cuda"));
  return lines;
}

std::string SlurmBody(const pb::Plan& plan, const ScriptOptions& options) {
  const bool saves = !plan.checkpointing().dir().empty();
  return fmt::format(
      "\n# Left over from the shell that submitted the job, these would mislead the ranks.\n"
      "unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT\n"
      "# After `sbatch --export=NONE`, srun would not pass on what this script exports.\n"
      "export SLURM_EXPORT_ENV=ALL\n{}{}{}{}"
      "srun --kill-on-bad-exit=1 --distribution=block --cpus-per-task=\"${{SLURM_CPUS_PER_TASK:-1}}\" "
      "\"${{command[@]}}\"{}\n",
      Nodes(plan) > 1 ? kFindMaster : "", saves ? kFindEnd : "", Exports(plan.job()),
      Array("command", Command(plan.job(), options)), saves ? fmt::format(kRequeue, kExitResumable) : "");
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
  names.merge(PathVariables(plan.data().cache_dir()));
  for (const std::string& path : plan.data().paths()) names.merge(PathVariables(path));
  for (const std::string& assignment : plan.job().environment()) {
    names.insert(VariableName(assignment));
    if (HasContainer(plan.job())) names.insert(std::string(kSecondName) + VariableName(assignment));
  }
  Words lines = {"PATH LD_LIBRARY_PATH CUDA_DEVICE_ORDER MASTER_PORT MRUN_JOB_ID",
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
                  is_pbs ? "cd \"$PBS_O_WORKDIR\"\n" : "", is_pbs ? "PBS_JOBID" : "COBALT_JOBID", Nodes(plan),
                  is_pbs ? "PBS_NODEFILE" : "COBALT_NODEFILE");
  return nodes + EndOfLimit(plan) + Exports(plan.job()) + Array("command", Command(plan.job(), options)) +
         Array("passed_on", PassedOn(plan)) + fmt::format("\nstopped_early={}", kExitResumable) +
         std::string(kStartOverSsh);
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
      "#!/bin/bash\n{}\n# Written by `mplan sbatch`. Its arguments go to mrun.\nset -euo "
      "pipefail\n{}{}",
      Directives(plan, options), NamePlan(options.plan),
      options.scheduler == "slurm" ? SlurmBody(plan, options) : SshBody(plan, options));
}

}  // namespace mplan
