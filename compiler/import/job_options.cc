#include "compiler/import/job_options.h"

#include <algorithm>

#include "compiler/config/text.h"
#include "compiler/import/files.h"
#include "compiler/import/shell/syntax.h"

namespace mplan::importer {
namespace {

using Texts = std::vector<std::string>;

struct Option {
  std::string_view tools;
  std::string_view spellings;
  Resource resource;
};

constexpr std::string_view kSlurm = "SBATCH srun";
constexpr std::string_view kTorch = "torchrun torch.distributed.run torch.distributed.launch ft_launcher";
constexpr std::string_view kMpi = "mpirun mpiexec aprun";
constexpr std::string_view kApptainer = "apptainer singularity";

constexpr Option kOptions[] = {
    {kSlurm, "-N --nodes", Resource::kNodes},
    {kSlurm, "-G --gpus", Resource::kGpus},
    {kSlurm, "--gpus-per-node --gres", Resource::kGpusPerNode},
    {kSlurm, "-n --ntasks", Resource::kTasks},
    {kSlurm, "--ntasks-per-node --tasks-per-node", Resource::kTasksPerNode},
    {kSlurm, "-c --cpus-per-task", Resource::kCpusPerTask},
    {kSlurm, "-p --partition", Resource::kPartition},
    {kSlurm, "-A --account", Resource::kAccount},
    {kSlurm, "-t --time", Resource::kTime},
    {"SBATCH", "-q --qos", Resource::kQos},
    {"SBATCH", "--mem", Resource::kMemory},
    {kSlurm, "-J --job-name", Resource::kName},
    {kSlurm, "--container-image", Resource::kImage},
    {kSlurm, "--container-mounts", Resource::kMounts},
    {"PBS COBALT", "-q --queue", Resource::kPartition},
    {"PBS COBALT", "-A --project", Resource::kAccount},
    {"COBALT", "-n --nodecount", Resource::kNodes},
    {"COBALT", "-t --time", Resource::kTime},
    {kTorch, "--nnodes", Resource::kNodes},
    {kTorch, "--nproc-per-node", Resource::kRanksPerNode},
    {"deepspeed", "--num-nodes", Resource::kNodes},
    {"deepspeed", "--num-gpus", Resource::kRanksPerNode},
    {kMpi, "-n -np --np", Resource::kTasks},
    {kMpi, "-N -ppn --ppn -npernode --npernode --map-by", Resource::kTasksPerNode},
    {kApptainer, "-B --bind", Resource::kMounts},
};

// These say where and for whom a job runs. The rest shape its tasks, its logs or its end, as our script does
// itself.
constexpr std::string_view kOtherOptions[] = {
    "--constraint -C", "--prefer",    "--reservation", "--nodelist -w", "--exclude -x",  "--switches",
    "--segment",       "--network",   "--clusters -M", "--licenses -L", "--mem-per-cpu", "--mem-per-gpu",
    "--tmp",           "--mail-type", "--mail-user",   "--comment",     "--wckey"};

bool IsCount(std::string_view text) {
  return !text.empty() && text.size() < 8 && std::ranges::all_of(text, IsDigit);
}

// The count in "2-4" or "2:4" nodes, "gpu:a100:8" or "ppr:8:node"; empty if the option gives none.
std::string CountIn(const std::string& option, Resource resource, const std::string& value) {
  if (resource == Resource::kNodes) return value.substr(0, value.find_first_of("-:"));
  if (option == "--map-by") {
    const Texts parts = Words(value, ":");
    return parts.size() > 2 && parts[0] == "ppr" && parts[2] == "node" ? parts[1] : "";
  }
  if (resource != Resource::kGpus && resource != Resource::kGpusPerNode) return value;
  for (const std::string& item : Words(value, ",")) {
    if (option == "--gres" && !item.starts_with("gpu")) continue;
    const std::string last = item.substr(item.rfind(':') + 1);
    return IsCount(last) || HasUnknown(last) ? last : "1";
  }
  return "";
}

void Choose(JobOptions& options, Resource resource, std::string value, Place place) {
  const JobOptions::Choice* earlier = options.Find(resource);
  if (resource == Resource::kMounts && earlier != nullptr) {
    value = earlier->value + "," + value;
  } else if (value.empty() || (HasUnknown(value) && earlier != nullptr && resource != Resource::kImage)) {
    return;
  }
  options.choices[resource] = {std::move(value), place};
}

// Returns how many words it took: none if the tool has no such option.
size_t ReadOption(const std::string& tool, const Texts& words, size_t at, Place place, JobOptions& options) {
  const std::string& word = words[at];
  std::string name = word.substr(0, word.find('='));
  std::ranges::replace(name, '_', '-');
  std::optional<std::string> value;
  if (name.size() < word.size()) value = word.substr(name.size() + 1);
  if (word.size() > 2 && word[1] != '-' && !IsAmong(tool, kMpi)) {
    name = word.substr(0, 2);
    value = word.substr(2);
  }
  for (const Option& option : kOptions) {
    if (!IsAmong(tool, option.tools) || !IsAmong(name, option.spellings)) continue;
    if (!value && at + 1 == words.size()) break;
    Choose(options, option.resource, CountIn(name, option.resource, value ? *value : words[at + 1]), place);
    if (option.resource == Resource::kImage) options.container_runtime = "pyxis";
    return value ? 1 : 2;
  }
  if (tool != "SBATCH") return 0;
  if (name == "--exclusive") {
    options.others[name] = {value.value_or(""), place};
    return 1;
  }
  for (const std::string_view spellings : kOtherOptions) {
    if (!IsAmong(name, spellings) || (!value && at + 1 == words.size())) continue;
    options.others[Words(spellings).front()] = {value ? *value : words[at + 1], place};
    return value ? 1 : 2;
  }
  return 0;
}

// As in select=2:ngpus=4,walltime=1:00:00
void ReadPbsResources(const std::string& list, Place place, JobOptions& options) {
  for (const std::string& request : Words(list, ",")) {
    if (request.starts_with("walltime=")) {
      const std::string time = request.substr(request.find('=') + 1);
      Choose(options, Resource::kTime, IsCount(time) ? "0:" + time : time, place);
      continue;
    }
    for (const std::string& item : Words(request, ":")) {
      const std::string name = item.substr(0, item.find('='));
      const std::string value = item.substr(item.find('=') + 1);
      if (IsAmong(name, "select nodes")) Choose(options, Resource::kNodes, value, place);
      if (IsAmong(name, "ngpus gpus")) Choose(options, Resource::kGpusPerNode, value, place);
      if (name == "mpiprocs") Choose(options, Resource::kTasksPerNode, value, place);
    }
  }
}

// A directive is not shell code: it has quotes and comments, but no variables.
Texts DirectiveWords(std::string_view line) {
  Texts words(1);
  char quote = 0;
  for (const char c : line) {
    if (quote == 0 && c == '#' && words.back().empty()) break;
    if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else if (quote == 0 && (c == ' ' || c == '\t')) {
      words.emplace_back();
    } else {
      words.back() += c;
    }
  }
  std::erase(words, "");
  return words;
}

void ReadDirective(const Texts& words, Place place, JobOptions& options) {
  options.schedulers.insert(words[0]);
  for (size_t at = 1; at < words.size(); ++at) {
    if (!words[at].starts_with('-')) continue;
    if (words[0] == "PBS" && words[at].starts_with("-l")) {
      ReadPbsResources(words[at] == "-l" && at + 1 < words.size() ? words[at + 1] : words[at].substr(2),
                       place, options);
    } else {
      ReadOption(words[0], words, at, place, options);
    }
  }
}

// As in `env A=1`, `-x A=1` and `--export=ALL,A=1`.
void ReadAssignments(const std::string& word, JobOptions& options) {
  const bool is_list = word.starts_with("--export=") || word.starts_with("--env=");
  for (const std::string& item : is_list ? Words(word.substr(word.find('=') + 1), ",") : Texts{word}) {
    const std::string name = item.substr(0, item.find('='));
    if (name != item && IsName(name)) options.environment[name] = item.substr(name.size() + 1);
  }
}

// The launchers' own settings win. Apptainer hands APPTAINERENV_X to its container as X.
void AddExportedVariables(const Launch& launch, JobOptions& options) {
  auto exported = launch.environment;
  for (const auto& [name, value] : options.environment) exported[name] = value;
  const auto add = [&](std::string_view prefix) {
    for (const auto& [name, value] : exported) {
      if (name.starts_with(prefix)) options.environment.emplace(name.substr(prefix.size()), value);
    }
  };
  if (options.container_runtime != "apptainer") add("");
  for (const std::string_view prefix : {"APPTAINERENV_", "SINGULARITYENV_", ""}) add(prefix);
}

}  // namespace

std::vector<Directive> FindDirectives(Report& report, std::string_view script, Place start) {
  std::vector<Directive> directives;
  bool is_past_commands = false;
  for (const std::string_view line : Split(script, "\n")) {
    is_past_commands |= !Trim(line).empty() && !Trim(line).starts_with('#');
    // From here on they may belong to a job that the script writes.
    if (is_past_commands &&
        (line.find("<<") != std::string_view::npos || line.find("#!/") != std::string_view::npos))
      break;
    if (!IsAmong(line.substr(0, line.find_first_of(" \t")), "#SBATCH #PBS #COBALT")) continue;
    const Place place = start.After(line.data() - script.data());
    if (is_past_commands) {
      report.Warn(place, "late-directive",
                  "a scheduler ignores directives after the first command, and so does the importer");
      break;
    }
    directives.push_back({DirectiveWords(line.substr(1)), place});
  }
  return directives;
}

JobOptions ReadRequest(const Session& session, const JobRequest& request) {
  JobOptions options;
  for (const Directive& directive : request.directives)
    ReadDirective(directive.words, directive.place, options);
  if (request.command_line) {
    // Even a value that is not known replaces the directive's.
    JobOptions overrides;
    ReadDirective(request.command_line->words, request.command_line->place, overrides);
    for (const auto& [resource, choice] : overrides.choices) options.choices[resource] = choice;
    for (const auto& [name, choice] : overrides.others) options.others[name] = choice;
    options.schedulers.merge(overrides.schedulers);
    if (!overrides.container_runtime.empty()) options.container_runtime = overrides.container_runtime;
  }
  const auto& given = session.request.environment;
  for (const char* name : {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}) {
    if (given.contains(name)) Choose(options, Resource::kNodes, given.at(name), {});
  }
  return options;
}

JobEnvironment EnvironmentOf(const JobOptions& options) {
  JobEnvironment environment;
  for (const std::string& scheduler : options.schedulers)
    environment.prefixes.insert(scheduler == "SBATCH" ? "SLURM_" : scheduler + "_");
  const auto provide = [&](Resource resource, std::string_view names) {
    for (const std::string& name : Words(names)) {
      if (options.Find(resource) != nullptr &&
          environment.prefixes.contains(name.substr(0, name.find('_') + 1)))
        environment.variables[name] = options.Find(resource)->value;
    }
  };
  const JobOptions::Choice* nodes = options.Find(Resource::kNodes);
  const JobOptions::Choice* tasks = options.Find(Resource::kTasksPerNode);
  if (options.schedulers.contains("SBATCH") && nodes != nullptr && tasks != nullptr &&
      IsCount(nodes->value) && IsCount(tasks->value)) {
    for (const char* name : {"SLURM_NTASKS", "SLURM_NPROCS"})
      environment.variables[name] = std::to_string(std::stoll(nodes->value) * std::stoll(tasks->value));
  }
  provide(Resource::kNodes, "SLURM_NNODES SLURM_JOB_NUM_NODES COBALT_JOBSIZE COBALT_PARTSIZE");
  provide(Resource::kGpusPerNode, "SLURM_GPUS_PER_NODE SLURM_GPUS_ON_NODE");
  provide(Resource::kGpus, "SLURM_GPUS");
  provide(Resource::kTasks, "SLURM_NTASKS SLURM_NPROCS");
  provide(Resource::kTasksPerNode, "SLURM_NTASKS_PER_NODE");
  provide(Resource::kCpusPerTask, "SLURM_CPUS_PER_TASK");
  provide(Resource::kName, "SLURM_JOB_NAME");
  provide(Resource::kAccount, "SLURM_JOB_ACCOUNT");
  return environment;
}

Start HowItStarts(const Launch& launch) {
  Start start;
  const Texts& words = launch.launcher;
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string& word = words[at];
    const std::string name = BaseName(word);
    if (word.starts_with('-')) {
      const std::string option = Folded(word.substr(0, word.find('=')));
      start.names_nodes |= IsAmong(option, "nnodes nnode numnodes");
      start.names_ranks |= option.starts_with("nproc");
      start.has_hostfile |= option == "hostfile";
      continue;
    }
    // An unknown count of tasks hides as much as an unknown list of options.
    const bool is_value = at > 0 && words[at - 1].starts_with('-') &&
                          !IsAmong(words[at - 1], "--standalone -n -np") &&
                          words[at - 1].find('=') == std::string::npos;
    start.is_opaque |= (IsOneUnknown(word) && !is_value) || word.ends_with(".sh") || word.ends_with(".py") ||
                       word.starts_with("PET_");
    start.has_torchrun |= IsAmong(name, kTorch);
    start.has_task_launcher |= name == "srun" || IsAmong(name, kMpi);
    start.ends_in_python = name.starts_with("python");
  }
  // torchrun also takes its options from these.
  for (const auto& [name, value] : launch.environment) start.is_opaque |= name.starts_with("PET_");
  return start;
}

void ReadLaunchers(const Launch& launch, JobOptions& options) {
  const Texts& words = launch.launcher;
  std::string tool;
  for (size_t at = 0; at < words.size(); ++at) {
    const std::string& word = words[at];
    const std::string name = BaseName(word);
    ReadAssignments(word, options);
    if (word.starts_with('-')) {
      const auto spelt = launch.flag_places.find(word.substr(0, word.find('=')));
      const size_t taken = ReadOption(
          tool, words, at, spelt == launch.flag_places.end() ? launch.place : spelt->second, options);
      const bool has_value =
          IsAmong(tool, kApptainer) &&
          IsAmong(word, "--env --env-file --pwd --cwd --home -H --overlay -o --mount --workdir -W");
      if ((taken == 2 || has_value) && ++at < words.size()) ReadAssignments(words[at], options);
    } else if (IsAmong(tool, kApptainer) && !IsAmong(word, "exec run")) {
      Choose(options, Resource::kImage, word, launch.place);
      options.container_runtime = "apptainer";
      tool.clear();
    } else if (std::ranges::any_of(kOptions,
                                   [&name](const Option& option) { return IsAmong(name, option.tools); })) {
      tool = name;
      options.has_rank_launcher |= tool == "deepspeed" || IsAmong(tool, kTorch);
    } else if (name.starts_with("python") || IsAmong(name, "numactl env nsys docker podman")) {
      tool.clear();
    }
  }
  for (const char* name :
       {"APPTAINER_BIND", "SINGULARITY_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BINDPATH"}) {
    if (options.container_runtime == "apptainer" && launch.environment.contains(name))
      Choose(options, Resource::kMounts, launch.environment.at(name), launch.place);
  }
  AddExportedVariables(launch, options);
}

}  // namespace mplan::importer
