// Layouts are compiled in the order of their least possible time, until the rest cannot beat the best.

#include "compiler/tune/search.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <deque>
#include <functional>
#include <future>
#include <map>
#include <span>
#include <thread>

#include "compiler/compile.h"
#include "compiler/config/fp8_experts.h"
#include "compiler/config/run_length.h"
#include "compiler/config/stack.h"
#include "compiler/cost/memory.h"
#include "compiler/cost/time.h"
#include "compiler/tune/bounds.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

// Layouts that are compiled side by side. It is also the most threads, as a login node is shared.
constexpr size_t kBatch = 8;
// Families that are measured between two looks at the clock.
constexpr size_t kFamiliesAtOnce = 16;

using Clock = std::chrono::steady_clock;

void ForEachInParallel(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    for (size_t index = next++; index < count; index = next++) work(index);
  };
  std::vector<std::future<void>> others;
  const auto threads = std::min<size_t>({std::thread::hardware_concurrency(), kBatch, count});
  for (size_t i = 1; i < threads; ++i)
    others.push_back(std::async(std::launch::async | std::launch::deferred, drain));
  drain();
  for (std::future<void>& other : others) other.get();
}

// A profile's measurements are most of its text, and change no plan. The search has them in its Hardware.
Stack ReadWithoutMeasurements(const ConfigSource& source) {
  Diagnostics faults;
  std::optional<Stack> stack = ReadStack(KeyTable(), source.name, source.overrides, faults, source.text);
  if (!stack || HasErrors(faults)) throw Error("{} changed while it was being tuned", source.name);
  std::erase_if(stack->merged.settings,
                [](const auto& setting) { return setting.first.starts_with("cluster.measured."); });
  return *std::move(stack);
}

// In doublings of the sizes that a family's layouts share.
double Distance(const Layout& first, const Layout& second) {
  double distance = 0;
  for (const auto size :
       {&Layout::tensor, &Layout::context, &Layout::expert, &Layout::expert_tensor, &Layout::micro_batch})
    distance += std::abs(std::log2(first.*size) - std::log2(std::max<int64_t>(second.*size, 1)));
  return distance;
}

// What a candidate's place in the queue rests on. Each costs more to find than the one before.
enum class Evidence : uint8_t { kFullerLayout, kBound, kCloserBound };

struct Candidate {
  size_t family = 0;
  Layout layout;
  Evidence evidence = Evidence::kFullerLayout;
};

class Search {
 public:
  Search(const ConfigSource& source, const Spec& spec, const SearchOptions& options)
      : stack_(ReadWithoutMeasurements(source)),
        spec_(spec),
        options_(options),
        hardware_(HardwareOf(spec.cluster)),
        families_(LayoutFamilies(spec, PinnedLayout(options.pins, spec))),
        bounds_(families_.size()) {
    for (size_t family = 0; family < families_.size(); ++family) {
      pinned_.push_back(WithPins(families_[family], options.pins, spec));
      if (!pinned_.back().empty()) unmeasured_.push_back(family);
    }
    // If time runs short, those that are most like the config's own layout are the likeliest to be good.
    std::ranges::stable_sort(unmeasured_, {}, [this, own = LayoutOf(spec)](size_t family) {
      return Distance(families_[family].front(), own);
    });
  }

  // Each round measures for a third of the remaining time, since its bounds take about as long again, and the
  // rest is for compiling. Mostly the first measures all families.
  SearchResult Run() && {
    while (!unmeasured_.empty() && !IsOver()) {
      const Clock::time_point now = Clock::now();
      MeasureUntil(now + (options_.deadline - now) / 3);
      CompileTheBest();
    }
    return std::move(result_);
  }

 private:
  // Asked only while work remains.
  bool IsOver() {
    if (options_.stop_at_first && !result_.best.empty()) return true;
    if (options_.show_progress) options_.show_progress(result_);
    result_.timed_out = Clock::now() >= options_.deadline;
    return result_.timed_out;
  }

  void MeasureUntil(Clock::time_point end) {
    std::vector<size_t> measured;
    do {
      const size_t first = measured.size();
      for (; measured.size() < first + kFamiliesAtOnce && !unmeasured_.empty(); unmeasured_.pop_front())
        measured.push_back(unmeasured_.front());
      ForEachInParallel(measured.size() - first, [&](size_t i) { MeasureFamily(measured[first + i]); });
      for (const size_t family : std::span(measured).subspan(first))
        result_.layouts += bounds_[family] ? std::ssize(pinned_[family]) : 0;
    } while (!unmeasured_.empty() && !IsOver() && Clock::now() < end);
    // Among equals, the simplest layout comes first.
    std::ranges::sort(measured);
    for (const size_t family : measured) {
      if (!bounds_[family]) continue;
      if (IsOver()) return;
      for (const Layout& layout : pinned_[family]) Enqueue({family, layout});
    }
  }

  void CompileTheBest() {
    for (auto batch = NextBatch(); !batch.empty(); batch = NextBatch()) {
      std::vector<std::optional<Trial>> trials(batch.size());
      std::atomic<bool> is_late = false;
      ForEachInParallel(batch.size(), [&](size_t i) {
        if (Clock::now() < options_.deadline) {
          trials[i] = Try(batch[i].second.layout);
        } else {
          is_late = true;
        }
      });
      result_.timed_out = result_.timed_out || is_late;
      for (size_t i = 0; i < batch.size(); ++i) {
        if (!trials[i]) continue;
        ++result_.compiled;
        if (trials[i]->fits) {
          result_.best.push_back(*std::move(trials[i]));
        } else {
          SaveMemory(batch[i].second, std::max(batch[i].first, trials[i]->seconds));
        }
      }
      std::ranges::stable_sort(result_.best, {}, &Trial::seconds);
      result_.best.resize(std::min(options_.count, result_.best.size()));
    }
  }

  std::optional<Config> Load(const Layout& layout) const {
    std::optional<Config> config = LoadVariant(stack_, OverridesFor(layout, spec_));
    if (!config || !KeepsBatches(config->spec) || HasFp8Experts(config->spec) != HasFp8Experts(spec_))
      return std::nullopt;
    return config;
  }

  // With `round_batch_down`, another layout may run other batches, at the end or during a ramp-up.
  bool KeepsBatches(const Spec& spec) const {
    if (!spec.train.round_batch_down) return true;
    Spec own = spec;
    own.train.round_batch_down = spec_.train.round_batch_down;
    own.train.micro_batch = spec_.train.micro_batch;
    own.parallel.data = spec_.parallel.data;
    const auto batches = [](const Spec& each) { return BatchPhases(each, RunSteps(each)); };
    const auto same = [](BatchPhase a, BatchPhase b) { return a.steps == b.steps && a.samples == b.samples; };
    return RunningBatch(spec, spec.train.global_batch) == spec_.train.global_batch &&
           std::ranges::equal(batches(spec), batches(own), same);
  }

  void MeasureFamily(size_t family) {
    for (const Layout& layout : families_[family]) {
      if (layout.schedule != PipelineSchedule::kOneForwardOneBackward || layout.fsdp) continue;
      if (std::optional<Config> config = Load(layout)) {
        bounds_[family].emplace(*std::move(config), hardware_);
        return;
      }
    }
  }

  void Enqueue(Candidate candidate, double known_seconds = 0) {
    const bool closer = candidate.evidence == Evidence::kBound;
    const Bound bound = bounds_[candidate.family]->Of(candidate.layout, closer);
    const double seconds = std::max(bound.seconds, known_seconds);
    candidate.evidence = closer ? Evidence::kCloserBound : Evidence::kBound;
    if (bound.may_fit) {
      queue_.emplace(seconds, candidate);
    } else {
      SaveMemory(candidate, seconds);
    }
  }

  // Recomputation and offload never save time, so they are tried only where less of them does not fit.
  void SaveMemory(const Candidate& candidate, double seconds) {
    for (const Layout& leaner : LeanerLayouts(candidate.layout, options_.pins, spec_))
      queue_.emplace(seconds, Candidate{.family = candidate.family, .layout = leaner});
  }

  std::vector<std::pair<double, Candidate>> NextBatch() {
    std::vector<std::pair<double, Candidate>> batch;
    while (!queue_.empty() && batch.size() < kBatch) {
      const auto [seconds, candidate] = *queue_.begin();
      if (result_.best.size() == options_.count && seconds >= result_.best.front().seconds) break;
      if (IsOver()) break;
      queue_.erase(queue_.begin());
      if (candidate.evidence == Evidence::kCloserBound) {
        batch.emplace_back(seconds, candidate);
      } else {
        Enqueue(candidate, seconds);
      }
    }
    return batch;
  }

  std::optional<Trial> Try(const Layout& layout) const {
    if (layout.recompute == Recompute::kAuto) {
      // Finding the least recomputation takes many compilations, and one shows whether any can do.
      Layout leanest = layout;
      leanest.recompute = Recompute::kFull;
      std::optional<Trial> trial = Try(leanest);
      if (!trial || static_cast<double>(trial->needed_bytes) > spec_.cluster.gpu_memory_gib * kGiB)
        return trial;
    }
    const std::optional<Config> config = Load(layout);
    if (!config) return std::nullopt;
    Trial trial = TryConfig(*config, hardware_);
    trial.overrides = OverridesFor(layout, spec_);
    return trial;
  }

  Stack stack_;
  const Spec& spec_;
  const SearchOptions& options_;
  Hardware hardware_;
  std::vector<LayoutFamily> families_;
  std::vector<LayoutFamily> pinned_;  // Of each, the layouts that are searched. Its bounds may need others.
  std::vector<std::optional<FamilyBounds>> bounds_;  // Absent where the config allows none of the family.
  std::deque<size_t> unmeasured_;
  std::multimap<double, Candidate> queue_;  // By least possible seconds.
  SearchResult result_;
};

}  // namespace

Trial TryConfig(const Config& config, const Hardware& hardware) {
  const pb::Plan plan = Compile(config);
  const Prediction prediction = Predict(plan, hardware);
  return {.spec = config.spec,
          .recomputation = plan.training().recomputation(),
          .fits = FitsWithMargin(plan),
          .needed_bytes = NeededBytes(plan),
          .offloaded_bytes = OffloadedBytes(plan),
          .seconds = prediction.step.seconds,
          .tokens_per_second = prediction.tokens_per_second,
          .mfu = prediction.mfu,
          .breakdown = prediction.step.breakdown};
}

SearchResult SearchLayouts(const ConfigSource& source, const Spec& spec, const SearchOptions& options) {
  return Search(source, spec, options).Run();
}

}  // namespace mplan
