#include "runtime/cli/selftest.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "runtime/calibrate/median.h"
#include "runtime/checkpoint/file.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/cli/run.h"
#include "runtime/data/expand_path.h"
#include "runtime/launch/faults.h"
#include "runtime/launch/launchers.h"
#include "runtime/launch/local.h"
#include "runtime/launch/stop_signals.h"
#include "runtime/selftest/dumps.h"
#include "runtime/selftest/rank_checks.h"
#include "runtime/selftest/report.h"
#include "runtime/train/tensor_dump.h"
#include "schema/schedule.h"
#include "schema/secrets.h"
#include "schema/selftest_suite.h"
#include "support/files.h"

namespace mplan {
namespace {

namespace fs = std::filesystem;

using Kind = SelftestPart::Kind;
using Verdict = PartResult::Verdict;

constexpr std::string_view kMachines = "machines.txt";
constexpr std::string_view kProfile = "site.toml";

// After these, the parts that are left count as failed, and the report is still printed.
constexpr std::initializer_list<int> kStopSignals = {SIGTERM, SIGUSR1, SIGUSR2};

// The first step also loads kernels and touches memory for the first time.
double StepSeconds(const fs::path& metrics) {
  std::vector<double> seconds;
  std::ifstream lines(metrics);
  for (std::string line; std::getline(lines, line);) {
    const nlohmann::json record = nlohmann::json::parse(line);
    if (record.contains("step_seconds") && record.at("step") > 1)
      seconds.push_back(record.at("step_seconds"));
  }
  if (seconds.empty()) throw Error("{} has no step after the first", metrics.string());
  return Median(seconds);
}

void CreateNewFolder(const fs::path& folder) {
  if (exists(folder)) throw Error("{} exists already; give --selftest-name a new name", folder.string());
  CreateFolders(folder);
}

// What a failed part wrote stays, as evidence.
void Discard(const fs::path& folder) {
  std::error_code ignored;
  remove_all(folder, ignored);
}

class Selftest {
 public:
  Selftest(const RunOptions& options, const SelftestOptions& selftest)
      : options_(options),
        selftest_(selftest),
        rank_(options.node_rank.value_or(FindRankInfo(ReadEnvironment()).rank)),
        folder_(fs::absolute(selftest.name)) {
    try {
      suite_ = LoadSuite(selftest.suite);
      plan_ = LoadPlan(options.plan).plan;
      saves_ = (suite_.parent.empty() ? folder_ : ExpandPath(suite_.parent)) / (selftest.name + "-saves");
    } catch (const Error& error) {
      const std::string node = FindRankInfo(ReadEnvironment()).node;
      throw Error("on {}: {}", node.empty() ? HostName() : node, error.what());
    }
    if (options_.device.kind.empty()) options_.device.kind = "cuda";
  }

  int Run() {
    if (Leads()) {
      RefuseRunFolder();
      CreateNewFolder(folder_);
      Say(fmt::format("the self-test works in {}\n", folder_.string()));
    }
    // Its saves are no run's, so the job script must neither requeue nor remember them.
    for (const char* mark : {"MRUN_SAVED_MARK", "MRUN_RESUME_MARK"}) unsetenv(mark);
    setenv(kSelftestSaves, saves_.c_str(), /*replace=*/1);
    CatchStopSignals(kStopSignals);
    for (const SelftestPart& part : suite_.parts) {
      const PartResult& result = report_.parts.emplace_back(ResultOf(part));
      if (Leads()) Say(Line({.verdict = result.verdict, .name = result.name}));
    }
    // A failure of any other would make the launcher end rank 0 before its report.
    if (!Leads()) return 0;
    Describe();
    const std::string text = report_.Text();
    Say("\n" + text);
    SaveFile(text, folder_ / "report.txt");
    return report_.Passes() ? 0 : kExitFailed;
  }

 private:
  bool Leads() const { return rank_ == 0; }

  static void Say(const std::string& text) {
    fmt::print("{}", text);
    std::fflush(stdout);
  }

  void RefuseRunFolder() const {
    for (const fs::path& folder : {folder_.parent_path(), saves_.parent_path()}) {
      if (ListFolder(folder).empty()) continue;
      throw Error(
          "{} holds a run's checkpoints, which the self-test stays away from; start it in another folder, "
          "and "
          "give `checkpoint.dir` another on the same file system",
          folder.string());
    }
  }

  void Describe() {
    const auto per_node = static_cast<int>(plan_.placement().gpus_per_node());
    report_.versions = selftest_.versions();
    report_.job = fmt::format(
        "{} x {} ranks, through {}\nlogs in {}\ncheckpoints in {}\n", WorldSize(plan_) / per_node, per_node,
        options_.device.kind == "cpu" ? "Gloo" : "NCCL", folder_.string(), saves_.string());
    if (const std::string& runtime = plan_.job().container_runtime(); !runtime.empty() && runtime != "none")
      report_.job += fmt::format("in a container, by {}\n", runtime);
    if (exists(folder_ / kMachines)) report_.machines = ReadWholeFile(folder_ / kMachines);
    Environment environment = ReadEnvironment();
    report_.secrets = {environment["MRUN_SECRET"]};
    for (const std::string& assignment : plan_.job().environment()) {
      report_.job += Masked(assignment) + "\n";
      report_.secrets.push_back(environment[VariableName(assignment)]);
    }
  }

  PartResult ResultOf(const SelftestPart& part) {
    if (!part.skipped.empty()) return {Verdict::kSkip, part.name, part.skipped};
    if (const std::optional<std::string> signal = CaughtStopSignal())
      return {Verdict::kFail, part.name, "it did not run, because the job received " + *signal};
    part_ = &part;
    failure_.clear();
    MakeStarts();
    if (!Leads()) return {};
    if (!failure_.empty()) return {Verdict::kFail, part.name, failure_};
    if (part.kind == Kind::kKernels && options_.device.kind == "cpu")
      return {Verdict::kSkip, part.name, "the CPU runs the references themselves"};
    try {
      return {Verdict::kPass, part.name, Judge()};
    } catch (const std::exception& error) {
      return {Verdict::kFail, part.name, error.what()};
    }
  }

  // Every process makes the same, whatever fails.
  void MakeStarts() {
    RunOptions run = OptionsFor(part_->plans.at(0));
    switch (part_->kind) {
      case Kind::kKernels:
        run.check = [this](const CheckedRank& rank) { CheckCards(rank, folder_ / kMachines); };
        break;
      case Kind::kCollectives: run.check = CheckGroups; break;
      case Kind::kResume:
        run.train.stop_after = 1;
        Start(run);
        run = OptionsFor(part_->plans.at(1));
        [[fallthrough]];
      case Kind::kLayout: run.train.dump_folder = Named(""); break;
      case Kind::kSpeed: run.metrics = Named(".jsonl"); break;
      case Kind::kCalibration: run.calibrate = folder_ / kProfile; break;
    }
    Start(run);
  }

  // Of a part whose starts have succeeded. Returns what the report says of a pass, or throws.
  std::string Judge() {
    switch (part_->kind) {
      case Kind::kKernels: return "as their references, on every rank's GPU";
      case Kind::kCollectives: return "exact, in groups of every shape";
      case Kind::kLayout: return CompareWithOneRank(/*first_step=*/0);
      case Kind::kResume: return JudgeResume();
      case Kind::kSpeed:
        return fmt::format("a step: predicted {:.1f} ms, measured {:.1f} ms", 1e3 * part_->predicted_seconds,
                           1e3 * StepSeconds(Named(".jsonl")));
      case Kind::kCalibration: return fmt::format("wrote {}, for `cluster.profile`", kProfile);
    }
    throw Error("this mrun does not know the part; use the mplan of the same release");
  }

  std::string JudgeResume() {
    if (exists(Named("") / DumpName(1, 0)))
      throw Error("the second start did not find the first one's checkpoint in {}", saves_.string());
    std::string detail = CompareWithOneRank(/*first_step=*/2);
    Discard(saves_);
    return detail;
  }

  std::string CompareWithOneRank(int64_t first_step) {
    RunOptions alone = OptionsFor(part_->reference);
    const fs::path reference = folder_ / ("one-rank-" + alone.plan.stem().string());
    const int64_t last_step = TotalSteps(LoadPlan(alone.plan).plan.training());
    if (!exists(reference / DumpName(last_step, 0))) {
      alone.local = false;
      alone.train.dump_folder = reference;
      Start(alone, /*is_alone=*/true);
      if (!failure_.empty()) throw Error("on one rank: {}", failure_);
    }
    double error = 0;
    for (int64_t step = first_step; step <= last_step; ++step)
      error = std::max(error, CompareDumps(Named(""), WorldSize(plan_), reference, step, part_->tolerance));
    Discard(Named(""));
    return fmt::format("within {:.1e} of one rank (allowed: {:.0e})", error, part_->tolerance);
  }

  RunOptions OptionsFor(const std::string& plan) const {
    RunOptions run = options_;
    run.plan = selftest_.suite.parent_path() / plan;
    return run;
  }

  fs::path Named(std::string_view ending) const {
    std::string name = part_->name;
    std::ranges::replace(name, ' ', '-');
    return folder_ / (name + std::string(ending));
  }

  // Keeps the part's first failure.
  void Start(const RunOptions& run, bool is_alone = false) {
    if (!is_alone) ++starts_;
    const fs::path log = Named(fmt::format(".{}.log", is_alone ? "alone" : std::to_string(starts_)));
    const int status =
        RunLocalRanks(rank_, 1, [&](int /*rank*/) { return RunChild(run, is_alone, log); }).status;
    if (!Leads()) return;
    const std::string output = exists(log) ? ReadWholeFile(log) : "";
    report_.Quote(part_->name, output, /*with_network=*/part_->kind == Kind::kSpeed);
    if (status == 0 || !failure_.empty()) return;
    const std::string errors = ErrorsIn(output);
    failure_ =
        fmt::format("{}\nsee {}", errors.empty() ? fmt::format("it ended with status {}", status) : errors,
                    log.filename().string());
  }

  int RunChild(const RunOptions& run, bool is_alone, const fs::path& log) const {
    for (const int signal : kStopSignals) std::signal(signal, SIG_DFL);
    // Each start has ports of its own, so a rank that is early does not knock at the one before.
    setenv("MRUN_JOB_ID", fmt::format("{}.{}", selftest_.name, starts_).c_str(), /*replace=*/1);
    if (is_alone) {
      setenv("RANK", "0", /*replace=*/1);
      setenv("WORLD_SIZE", "1", /*replace=*/1);
    }
    try {
      if (Leads()) {
        const File file(log, File::Mode::kCreate);
        fcntl(file.descriptor(), F_SETFL, O_APPEND);
        for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(file.descriptor(), stream);
      }
      return RunPlan(run);
    } catch (const std::exception& error) {
      PrintErrors(error.what());
      return kExitFailed;
    }
  }

  RunOptions options_;
  const SelftestOptions& selftest_;
  const int rank_;  // With --node-rank, the node.
  const fs::path folder_;
  fs::path saves_;
  SelftestSuite suite_;
  pb::Plan plan_;
  SelftestReport report_;
  const SelftestPart* part_ = nullptr;
  std::string failure_;
  int starts_ = 0;
};

}  // namespace

int RunSelftest(const RunOptions& options, const SelftestOptions& selftest) {
  // It goes on after a part has failed, so the job script must not end it.
  unsetenv(kFaultFileVariable);
  return Selftest(options, selftest).Run();
}

}  // namespace mplan
