// What a script asks of its scheduler, its launchers and its container.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/import/session.h"

namespace mplan::importer {

enum class Resource : uint8_t {
  kNodes,
  kGpus,
  kGpusPerNode,
  kTasks,
  kTasksPerNode,
  kRanksPerNode,  // That one task starts, as torchrun does.
  kCpusPerTask,
  kPartition,
  kAccount,
  kTime,
  kQos,
  kMemory,
  kName,
  kImage,
  kMounts,
};

struct JobOptions {
  struct Choice {
    std::string value;
    Place place;
  };

  std::map<Resource, Choice> choices;
  std::map<std::string, Choice> others;  // sbatch's options that stand for no resource, by their long names.
  std::set<std::string> schedulers;      // "SBATCH", "PBS" or "COBALT"
  bool has_rank_launcher = false;
  std::string container_runtime;
  std::map<std::string, std::string> environment;  // Exported, or as in `mpirun -x NAME=VALUE`.

  const Choice* Find(Resource resource) const {
    return choices.contains(resource) ? &choices.at(resource) : nullptr;
  }
};

// Those before the script's first command, which are all that a scheduler reads.
std::vector<Directive> FindDirectives(Report& report, std::string_view script, Place start);

JobOptions ReadRequest(const Session& session, const JobRequest& request);

// What the scheduler would put in the environment.
JobEnvironment EnvironmentOf(const JobOptions& options);

// The launchers' options replace the directives', where they are known.
void ReadLaunchers(const Launch& launch, JobOptions& options);

// What the words before the entry point show of how its ranks start.
struct Start {
  bool has_task_launcher = false;  // srun or mpirun.
  bool has_torchrun = false;
  bool names_nodes = false;
  bool names_ranks = false;
  bool has_hostfile = false;
  bool ends_in_python = false;
  bool is_opaque = false;  // An unread wrapper or an unknown word might start more.
};
Start HowItStarts(const Launch& launch);

}  // namespace mplan::importer
