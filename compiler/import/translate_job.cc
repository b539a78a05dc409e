#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compiler/config/text.h"
#include "compiler/import/secrets.h"
#include "compiler/import/shell/syntax.h"
#include "compiler/import/translate.h"

namespace mplan::importer {
namespace {

// 0 if it is absent or not known.
int64_t CountIn(const std::string& text) {
  const double number = ParseNumber(text).value_or(0);
  return number >= 1 && number <= kMaxGpus ? static_cast<int64_t>(number) : 0;
}

int64_t Count(const Translation& run, Resource resource) {
  const JobOptions::Choice* choice = run.job.Find(resource);
  return choice == nullptr ? 0 : CountIn(choice->value);
}

void Copy(const Translation& run, Resource resource, const std::string& key) {
  const JobOptions::Choice& choice = *run.job.Find(resource);
  run.draft.Parse(key, choice.value, {choice.place});
}

bool HasOneTaskANode(const Translation& run) {
  const int64_t tasks = Count(run, Resource::kTasks);
  return Count(run, Resource::kTasksPerNode) == 1 || (tasks > 0 && tasks == Count(run, Resource::kNodes));
}

// One task with several GPUs, which starts its ranks by means that the script does not show.
bool IsWrapped(const Translation& run) {
  const Start start = HowItStarts(run.launch);
  return !run.job.has_rank_launcher && HasOneTaskANode(run) && Count(run, Resource::kGpusPerNode) > 1 &&
         (start.is_opaque || !start.ends_in_python);
}

// A launcher that starts the ranks itself is given one task a node, so then only GPUs count.
void CopyGpusPerNode(const Translation& run) {
  const bool counts_tasks = !run.job.has_rank_launcher && !IsWrapped(run);
  std::vector<Resource> sources = {Resource::kRanksPerNode};
  if (counts_tasks) sources.push_back(Resource::kTasksPerNode);
  if (!counts_tasks || Count(run, Resource::kTasks) == 0 || !run.draft.Has("cluster.nodes"))
    sources.push_back(Resource::kGpusPerNode);
  std::erase_if(sources, [&run](Resource source) {
    return run.job.Find(source) == nullptr || IsAmong(run.job.Find(source)->value, "gpu auto");
  });
  if (sources.empty()) return;
  const auto known =
      std::ranges::find_if(sources, [&run](Resource source) { return Count(run, source) > 0; });
  Copy(run, known == sources.end() ? sources[0] : *known, "cluster.gpus_per_node");
}

bool IsSizedByUser(const Draft& draft) {
  return draft.IsOverridden("cluster.nodes") || draft.IsOverridden("cluster.gpus_per_node");
}

// The ranks that start make the run, and its default batch, however many GPUs the job asks for.
void KeepToStartedRanks(const Translation& run) {
  Draft& draft = run.draft;
  const Start start = HowItStarts(run.launch);
  if (start.is_opaque) return;
  const auto set = [&](const std::string& key, int64_t count, const std::string& why) {
    draft.Set(key, count, run.Because("", why));
  };
  if (start.has_torchrun) {
    if (!start.names_nodes) set("cluster.nodes", 1, "torchrun's default");
    if (!start.names_ranks) set("cluster.gpus_per_node", 1, "torchrun's default");
    return;
  }
  if (run.job.has_rank_launcher || !start.ends_in_python || IsSizedByUser(draft)) return;
  int64_t ranks = Count(run, Resource::kTasks);
  if (!start.has_task_launcher) {
    // Without directives this may be the script that a launcher starts for each rank.
    if (run.job.schedulers.empty() || run.launch.environment.contains("WORLD_SIZE")) return;
    ranks = 1;
  } else if (!draft.Has("cluster.nodes") && !draft.Has("cluster.gpus_per_node")) {
    return;
  }
  const int64_t nodes = draft.Integer("cluster.nodes");
  const int64_t gpus = draft.Integer("cluster.gpus_per_node", ranks);
  if (ranks == 0 || ranks == nodes * gpus) return;
  const bool spreads = draft.Has("cluster.nodes") && ranks % nodes == 0;
  const int64_t each = spreads ? ranks / nodes : std::gcd(ranks, gpus);
  set("cluster.nodes", ranks / each, "");
  set("cluster.gpus_per_node", each, "");
}

void WarnOfIdleGpus(const Translation& run) {
  const int64_t asked = Count(run, Resource::kNodes) * Count(run, Resource::kGpusPerNode);
  const int64_t nodes = run.draft.Integer("cluster.nodes");
  const int64_t gpus = run.draft.Integer("cluster.gpus_per_node");
  if (IsSizedByUser(run.draft)) return;
  const std::vector<std::string> hints = {
      "import with `--set cluster.nodes=N --set cluster.gpus_per_node=N`"};
  if (IsWrapped(run)) {
    run.Warn("", "guessed-cluster", "each node's one task is taken to start a rank on each of its GPUs",
             hints);
  } else if (nodes * gpus < asked || nodes < Count(run, Resource::kNodes)) {
    run.Warn("", "idle-gpus",
             fmt::format(
                 "the launch starts {} x {} ranks, fewer than the job has GPUs for, and so does the config",
                 nodes, gpus),
             hints);
  }
}

// Of the whole job; 0 if the script does not say.
int64_t WorldSize(const Translation& run) {
  if (run.launch.is_from_log) return CountIn(run.launch.logged_world_size);
  const int64_t tasks = Count(run, Resource::kTasks);
  if (tasks > 0 && !run.job.has_rank_launcher) return tasks;
  if (tasks > 0 && Count(run, Resource::kRanksPerNode) > 0)
    return tasks * Count(run, Resource::kRanksPerNode);
  return Count(run, Resource::kGpus);
}

int64_t SmallestWorld(const Draft& draft) {
  const int64_t tensor = draft.Integer("parallel.tensor");
  const int64_t stage =
      std::lcm(tensor * draft.Integer("parallel.context"),
               draft.Integer("parallel.expert_tensor", tensor) * draft.Integer("parallel.expert"));
  return std::min<int64_t>(stage, kMaxGpus) * draft.Integer("parallel.pipeline");
}

std::string WithoutPassword(std::string image) {
  const size_t scheme = image.find("://");
  const size_t start = scheme == std::string::npos ? 0 : scheme + 3;
  const size_t at = image.find('@', start);
  if (at != std::string::npos && image.find(':', start) < at && image.find_first_of("/#", start) > at)
    image.erase(start, at + 1 - start);
  return image;
}

void TranslateContainer(const Translation& run) {
  const JobOptions::Choice* image = run.job.Find(Resource::kImage);
  if (image == nullptr) return;
  const JobOptions::Choice* mounts = run.job.Find(Resource::kMounts);
  const Unknowns& unknowns = run.session.unknowns;
  const std::optional<std::string> name = unknowns.AsPath(image->value);
  if (!name && !run.draft.Has("job.container_image")) {
    run.session.report.Warn(image->place, "left-out", "the container is left out, as its image is not known",
                            {"set `job.container_image`"});
    return;
  }
  run.draft.Parse("job.container_runtime", run.job.container_runtime, {image->place});
  if (name)
    run.draft.Set("job.container_image", WithoutPassword(*name),
                  {image->place, "", "It must be able to run mrun"});
  if (mounts == nullptr) return;
  std::vector<std::string> folders;
  for (const std::string& mount : Words(mounts->value, ",")) {
    if (const std::optional<std::string> folder = unknowns.AsPath(mount)) {
      folders.push_back(*folder);
    } else {
      run.session.report.Warn(
          mounts->place, "left-out",
          fmt::format("the mount `{}` is left out, as it is not known", unknowns.Show(mount)));
    }
  }
  if (!folders.empty()) run.draft.Set("job.container_mounts", folders, {mounts->place});
}

void TranslateEnvironment(const Translation& run) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : run.job.environment) {
    if (!IsAmong(name.substr(0, name.find('_')), "NCCL FI UCX")) continue;
    if (HasUnknown(value) || IsSecret(name, value, /*is_exported=*/true)) {
      run.Warn("", "left-out", fmt::format("`{}` is left out, as its value is secret or not known", name));
    } else {
      assignments.push_back(name + "=" + value);
    }
  }
  if (!assignments.empty()) run.draft.Set("job.environment", assignments, run.Because(""));
}

void WarnOfNoPlainValue(const Translation& run, Place place, std::string_view name) {
  run.session.report.Warn(place, "left-out",
                          fmt::format("`{}` is left out, as the script gives no plain value", name));
}

// Slurm's sizes are in MiB, unless they end in K, M, G or T, which a B may follow.
std::optional<double> GibIn(std::string_view size) {
  const size_t digits = std::min(size.find_first_not_of("0123456789"), size.size());
  const std::string unit = digits < size.size() ? Folded(size.substr(digits)) : "m";
  if (digits == 0 || digits > 12 || !IsAmong(unit, "k m g t kb mb gb tb")) return std::nullopt;
  return ParseNumber(size.substr(0, digits)).value_or(0) *
         std::pow(1024.0, static_cast<int>(std::string_view("kmgt").find(unit.front())) - 2);
}

void TranslateOtherOptions(const Translation& run) {
  std::vector<std::string> directives;
  Place place;
  for (const auto& [name, choice] : run.job.others) {
    const std::string& value = choice.value;
    if (name == "--exclusive" && value.empty()) {
      run.draft.Set("job.exclusive", true, {choice.place});
    } else if (value.empty() || HasUnknown(value) || value.find_first_of("<$\"\\") != std::string::npos ||
               std::ranges::any_of(value, IsControl)) {
      WarnOfNoPlainValue(run, choice.place, name);
    } else {
      const std::string_view quote = value.find_first_of(" '#") == std::string::npos ? "" : "\"";
      directives.push_back(fmt::format("{0}={1}{2}{1}", name, quote, value));
      place = choice.place;
    }
  }
  if (const JobOptions::Choice* memory = run.job.Find(Resource::kMemory)) {
    const std::optional<double> gib = GibIn(memory->value);
    if (!gib) {
      WarnOfNoPlainValue(run, memory->place, "--mem");
    } else if (*gib > 0) {
      run.draft.Set("job.memory_gib", *gib, {memory->place});
    } else if (!run.draft.Is("job.exclusive", true)) {
      directives.emplace_back("--mem=0");
      place = memory->place;
    }
  }
  if (!directives.empty()) run.draft.Set("job.directives", directives, {place});
}

}  // namespace

void TranslateCluster(const Translation& run) {
  Draft& draft = run.draft;
  if (run.job.Find(Resource::kNodes) != nullptr) Copy(run, Resource::kNodes, "cluster.nodes");
  CopyGpusPerNode(run);
  KeepToStartedRanks(run);
  const bool has_nodes = draft.Has("cluster.nodes");
  const bool has_gpus = draft.Has("cluster.gpus_per_node");
  if (run.session.report.has_errors() || (has_nodes && has_gpus)) return;

  int64_t world = WorldSize(run);
  const bool is_one_node = has_gpus && world == 0 && run.job.Find(Resource::kTasks) == nullptr &&
                           !run.launch.launcher.empty() && !HowItStarts(run.launch).has_hostfile;
  const bool is_guess = world == 0 && !is_one_node;
  if (world == 0) world = is_one_node ? 1 : SmallestWorld(draft);
  const auto share = [world](int64_t parts) { return (world + parts - 1) / parts; };
  const int64_t gpus = has_gpus     ? draft.Integer("cluster.gpus_per_node")
                       : has_nodes  ? share(draft.Integer("cluster.nodes"))
                       : world <= 8 ? world
                                    : std::gcd<int64_t>(world, 8);
  const Reason reason = run.Because("", is_guess || (!has_nodes && !has_gpus) ? "A guess" : "");
  if (!has_gpus) draft.Set("cluster.gpus_per_node", gpus, reason);
  if (!has_nodes) draft.Set("cluster.nodes", share(gpus), reason);
  if (reason.comment.empty()) return;
  run.Warn(
      "", "guessed-cluster",
      fmt::format("the input does not say how many {}, so the config takes {} x {}",
                  is_guess ? "GPUs the run has" : "GPUs a node has", draft.Integer("cluster.nodes"), gpus),
      {"import with `--set cluster.nodes=N --set cluster.gpus_per_node=N`"});
}

void TranslateJob(const Translation& run) {
  WarnOfIdleGpus(run);
  for (const auto& [resource, key] :
       {std::pair(Resource::kPartition, "job.partition"), std::pair(Resource::kAccount, "job.account"),
        std::pair(Resource::kQos, "job.qos"), std::pair(Resource::kTime, "job.time_limit")}) {
    const JobOptions::Choice* choice = run.job.Find(resource);
    if (choice == nullptr) continue;
    const bool is_usable =
        resource == Resource::kTime
            ? choice->value.find_first_not_of("0123456789:-") == std::string::npos
            : !HasUnknown(choice->value) && choice->value.find_first_of(" <$") == std::string::npos;
    if (is_usable) {
      run.draft.Set(key, choice->value, {choice->place});
    } else if (!run.draft.Has(key)) {
      WarnOfNoPlainValue(run, choice->place, key);
    }
  }
  if (const int64_t cpus = Count(run, Resource::kCpusPerTask); cpus > 0) {
    const int64_t ranks =
        run.job.has_rank_launcher || IsWrapped(run) ? run.draft.Integer("cluster.gpus_per_node") : 1;
    run.draft.Set(
        "job.cpus_per_task", std::max<int64_t>(cpus / ranks, 1),
        {run.job.Find(Resource::kCpusPerTask)->place, "", ranks > 1 ? "A task is one GPU's rank here" : ""});
  }
  TranslateOtherOptions(run);
  TranslateContainer(run);
  TranslateEnvironment(run);
}

}  // namespace mplan::importer
