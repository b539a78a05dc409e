#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>

#include "compiler/cli/commands.h"
#include "compiler/cli/planning.h"
#include "compiler/compile.h"
#include "compiler/config/review.h"
#include "compiler/config/run_length.h"
#include "compiler/config/sources.h"
#include "compiler/config/stack.h"
#include "compiler/report/report.h"
#include "compiler/report/toml.h"
#include "compiler/report/tuning.h"
#include "compiler/verify/verify.h"
#include "schema/output_file.h"
#include "schema/plan_file.h"
#include "support/error.h"
#include "support/files.h"
#include "support/units.h"

namespace mplan {
namespace {

// How far above the config's nodes the search for the fewest goes.
constexpr int64_t kMostGrowth = 64;
// The rounding of a longer sum in bf16 begins to show.
constexpr int64_t kMostBf16Terms = 32;
constexpr std::string_view kToSearchMore = "raise --time-limit, or narrow the search with --pin";

using Clock = std::chrono::steady_clock;

// Whether `path` is the config, one that it extends, or its cluster profile.
bool IsPartOf(const ConfigSource& source, const std::string& path) {
  const KeyTable table;
  Diagnostics ignored;
  const std::optional<Stack> stack = ReadStack(table, source.name, source.overrides, ignored, source.text);
  return IsSameFile(source.name, path) ||
         (stack &&
          std::ranges::any_of(stack->files, [&path](const auto& file) { return IsSameFile(file, path); }));
}

void RequireOutput(const ConfigSource& source, const Output& output) {
  if (IsPartOf(source, output.path)) RequireUnused(output);
  RequireReplaceable(output, Seal::kTunedConfig);
  std::error_code ignored;
  if (!exists(output.path, ignored)) RequireWritableFolder("config", output.path);
}

// A written winner would lack the other phases, and they inherit from the one that is tuned.
void RefusePhases(const ConfigSource& source) {
  const KeyTable table;
  Diagnostics ignored;
  const std::optional<Stack> stack = ReadStack(table, source.name, source.overrides, ignored, source.text);
  if (!stack || stack->phases.empty()) return;
  throw Error(
      "{} has phases, the second at {}, and tune searches one layout. Tune a config that extends it with "
      "`phase = []`, with --set for a later phase's keys, and copy each winner's keys into its phase",
      source.name, FormatPlace(stack->phases.front().location));
}

// What a refused config asks for, if another layout might put it right.
std::optional<Spec> SpecBehindLayoutFaults(const ConfigSource& source, const Diagnostics& diagnostics) {
  constexpr std::array<std::string_view, 5> kLayoutFaults = {"gpu-count", "uneven-split", "batch-size",
                                                             "micro-batch-count", "stage-layers"};
  for (const Diagnostic& diagnostic : diagnostics) {
    if (diagnostic.severity == Severity::kError && std::ranges::count(kLayoutFaults, diagnostic.code) == 0)
      return std::nullopt;
  }
  KeyTable table;
  Diagnostics ignored;
  const std::optional<Stack> stack = ReadStack(table, source.name, source.overrides, ignored, source.text);
  if (!stack) return std::nullopt;
  Spec spec = Review(table, stack->merged, ignored).spec();
  // It has no rounded batches to keep.
  spec.train.round_batch_down = false;
  // Its layout would say how many experts it has.
  return spec.model.moe.experts_per_rank > 0 ? std::nullopt : std::optional(spec);
}

// One line that is rewritten, and only on a terminal.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (is_terminal_) std::fputs("\r\x1b[K", stderr);
  }

  void Show(const SearchResult& so_far) {
    if (!is_terminal_ || Clock::now() < next_) return;
    next_ = Clock::now() + std::chrono::milliseconds(200);
    fmt::print(stderr, "\r\x1b[Ksearching: {} layouts, {} compiled{}", FormatCount(so_far.layouts),
               FormatCount(so_far.compiled),
               so_far.best.empty() ? "" : ", the best at " + FormatSeconds(so_far.best.front().seconds));
  }

 private:
  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  Clock::time_point next_;
};

SearchResult SearchOn(int64_t nodes, ConfigSource source, Spec spec, const SearchOptions& options) {
  if (nodes * spec.cluster.gpus_per_node > kMaxGpus) return {};
  const std::string setting = fmt::format("cluster.nodes={}", nodes);
  spec.cluster.nodes = nodes;
  source.overrides.push_back(setting);
  SearchResult result = SearchLayouts(source, spec, options);
  for (Trial& trial : result.best) trial.overrides.insert(trial.overrides.begin(), setting);
  return result;
}

// One more node can make a layout impossible, so every count below one that fits is tried.
SearchResult SearchFewestNodes(const ConfigSource& source, const Spec& spec, const SearchOptions& options) {
  SearchOptions any = options;
  any.count = 1;
  any.stop_at_first = true;
  SearchResult found;  // On the fewest nodes so far.
  const auto ends_at = [&](int64_t nodes) {
    SearchResult result = SearchOn(nodes, source, spec, any);
    found.timed_out = result.timed_out;
    if (result.best.empty()) return found.timed_out;
    found = std::move(result);
    return true;
  };
  int64_t enough = 1;
  while (!ends_at(enough)) {
    if (enough >= kMostGrowth * spec.cluster.nodes) return {};
    enough = enough < spec.cluster.nodes ? std::min(2 * enough, spec.cluster.nodes) : 2 * enough;
  }
  int64_t nodes = 1;
  while (!found.timed_out && nodes < enough && !ends_at(nodes)) ++nodes;
  if (found.timed_out) return found;
  SearchResult fastest = SearchOn(nodes, source, spec, options);
  if (!fastest.best.empty()) return fastest;
  found.timed_out = true;
  return found;
}

Clock::time_point Deadline(double seconds) {
  if (seconds <= 0) return Clock::time_point::max();
  return Clock::now() + std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(seconds));
}

SearchResult Search(const ConfigSource& source, const Spec& spec, const TuneOptions& options,
                    Clock::time_point deadline) {
  ProgressLine line;
  const SearchOptions search = {.count = options.top,
                                .pins = options.pins,
                                .deadline = deadline,
                                .show_progress = [&line](const SearchResult& so_far) { line.Show(so_far); }};
  return options.fewest_nodes ? SearchFewestNodes(source, spec, search) : SearchLayouts(source, spec, search);
}

// These change the numerics, so the user has to choose them. Each is added to those before it.
void SuggestSmallMemory(ConfigSource source, const Spec& spec, const Pins& pins, Clock::time_point deadline) {
  const OptimizerSpec& optimizer = spec.optimizer;
  std::vector<std::string> added;
  for (const auto& [is_open, setting] :
       {std::pair(optimizer.state_precision != Storage::kBf16, "optimizer.state_precision=bf16"),
        std::pair(optimizer.master_weights, "optimizer.master_weights=false"),
        std::pair(optimizer.gradient_precision != Storage::kBf16, "optimizer.gradient_precision=bf16")}) {
    if (!is_open) continue;
    source.overrides.push_back(added.emplace_back(setting));
    if (SearchLayouts(source, spec, {.stop_at_first = true, .pins = pins, .deadline = deadline}).best.empty())
      continue;
    fmt::print(stderr, "mplan: note: a layout fits with `--set {}`, which changes the numerics\n",
               fmt::join(added, " --set "));
    return;
  }
}

[[noreturn]] void RefuseEmpty(const SearchResult& result, const Spec& spec, const TuneOptions& options) {
  const std::string_view pinned = options.pins.empty() ? "" : " with the pinned keys";
  if (result.timed_out)
    throw Error("no layout that fits was found in {} s; {}", options.seconds, kToSearchMore);
  if (options.fewest_nodes)
    throw Error("no layout fits{}, even on {} nodes", pinned, kMostGrowth * spec.cluster.nodes);
  if (result.layouts == 0) {
    throw Error("no layout{} splits the model and a global batch of {} over {} GPUs", pinned,
                spec.train.global_batch, FormatCount(spec.cluster.Gpus()));
  }
  throw Error("none of {} layouts{} fits with 1 GiB to spare; --fewest-nodes finds how many nodes one needs",
              FormatCount(result.layouts), pinned);
}

void NoteRefusedLayout(const Diagnostics& diagnostics) {
  const auto fault = std::ranges::find(diagnostics, Severity::kError, &Diagnostic::severity);
  if (fault != diagnostics.end())
    fmt::print(stderr, "mplan: note: the config's own layout cannot run: {}\n", fault->message);
}

void WarnOfLongerSums(const Spec& winner, const std::optional<Trial>& own) {
  const auto micro_batches = [](const Spec& spec) { return spec.train.global_batch / BatchUnit(spec); };
  if (winner.optimizer.gradient_precision != Storage::kBf16 ||
      micro_batches(winner) <= std::max(kMostBf16Terms, own ? micro_batches(own->spec) : 0))
    return;
  fmt::print(
      stderr,
      "mplan: warning: the first layout sums {} micro-batches in bf16, and the rounding error grows with "
      "their number; consider `optimizer.gradient_precision = \"fp32\"`\n",
      FormatCount(micro_batches(winner)));
}

// Verifies the winner, and writes it if asked to.
void Deliver(ConfigSource source, const Trial& winner, const std::string& output) {
  source.overrides.insert(source.overrides.end(), winner.overrides.begin(), winner.overrides.end());
  // Only the config's own layout still counts experts by rank, and a written config gives their total.
  if (winner.spec.model.moe.experts_per_rank > 0) {
    source.overrides.push_back(fmt::format("model.moe.experts={}", winner.spec.model.moe.experts));
    source.overrides.push_back(fmt::format("parallel.expert={}", winner.spec.parallel.expert));
  }
  Diagnostics warnings;
  const Config config = LoadConfig(source, warnings).value();
  Verify(Compile(config));
  for (const Diagnostic& warning : warnings) {
    if (warning.code != "no-effect" && !winner.overrides.empty()) PrintDiagnostics({warning});
  }
  if (!output.empty()) {
    SaveFile(Sealed(AsToml(config, warnings), Seal::kTunedConfig), output);
    fmt::print("\nThe first is verified, and written to {}\n", output);
  } else if (winner.overrides.empty()) {
    fmt::print("\nThe first is the config's own layout, and is verified.\n");
  } else {
    fmt::print("\nThe first is verified. Write it with -o FILE, or use:\n  --set {}\n",
               fmt::join(winner.overrides, " --set "));
  }
}

}  // namespace

int RunTune(const ConfigSource& source, const TuneOptions& options) {
  if (LooksLikePlan(source.name)) throw Error("{} is a compiled plan; tune needs its config", source.name);
  std::error_code ignored;
  if (std::filesystem::is_fifo(source.name, ignored))
    throw Error("{} is a pipe, and tune reads its config many times; save it to a file", source.name);
  RefusePhases(source);
  if (!options.output.empty()) RequireOutput(source, {"-o", options.output, options.force});
  Diagnostics diagnostics;
  const std::optional<Config> config = LoadConfig(source, diagnostics);
  std::optional<Spec> spec = config ? config->spec : SpecBehindLayoutFaults(source, diagnostics);
  if (config || !spec) PrintDiagnostics(diagnostics);
  if (!spec) return kExitFailed;
  if (config) spec->train.global_batch = RunningBatch(*spec, spec->train.global_batch);

  const Clock::time_point deadline = Deadline(options.seconds);
  const Clock::time_point start = Clock::now();
  const std::optional<Trial> own =
      config ? std::optional(TryConfig(*config, HardwareOf(spec->cluster))) : std::nullopt;
  // The limit is for the whole answer. The last trial and the winner's proof each take up to as long as this
  // one.
  const Clock::duration to_finish = std::min(2 * (Clock::now() - start), (deadline - start) / 4);
  SearchResult result = Search(source, *spec, options, deadline - to_finish);
  // The config's own layout may be one that the search leaves out.
  const auto is_beaten = [&own](const Trial& best) {
    return std::pair(best.spec.cluster.nodes, best.seconds) <=
           std::pair(own->spec.cluster.nodes, own->seconds);
  };
  if (own && own->fits && (result.best.empty() || !is_beaten(result.best.front()))) {
    result.best.insert(result.best.begin(), *own);
    result.best.resize(std::min(result.best.size(), options.top));
  }
  if (result.best.empty()) {
    if (!config) PrintDiagnostics(diagnostics);
    if (!result.timed_out && result.layouts > 0) SuggestSmallMemory(source, *spec, options.pins, deadline);
    RefuseEmpty(result, *spec, options);
  }
  if (result.timed_out)
    fmt::print(stderr, "mplan: note: these are the best found in {} s; for more, {}\n", options.seconds,
               kToSearchMore);
  if (!config) NoteRefusedLayout(diagnostics);
  WarnOfLongerSums(result.best.front().spec, own);
  const ClusterSpec& cluster = result.best.front().spec.cluster;
  fmt::print("{} GPU{} on {} node{}{}: {} layouts, of which {} had to be compiled\n\n{}",
             FormatCount(cluster.Gpus()), cluster.Gpus() == 1 ? "" : "s", FormatCount(cluster.nodes),
             cluster.nodes == 1 ? "" : "s",
             options.fewest_nodes && !result.timed_out ? ", the fewest that fit" : "",
             FormatCount(result.layouts), FormatCount(result.compiled), DescribeTrials(result.best, own));
  Deliver(source, result.best.front(), options.output);
  return 0;
}

}  // namespace mplan
