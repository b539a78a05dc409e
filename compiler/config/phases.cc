#include "compiler/config/phases.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <iterator>
#include <tuple>

#include "compiler/config/phase_settings.h"
#include "compiler/config/resolve.h"
#include "schema/phases.h"

namespace mplan {
namespace {

// Above that of every key of the config's own tables and of the phases before, so errors point at the phase.
constexpr int kPrecedenceOfPhase = 100;

bool IsAmong(std::string_view key, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [key](std::string_view start) { return key.starts_with(start); });
}

bool IsLength(std::string_view key) {
  return key == "train.steps" || key == "train.samples" || key == "train.tokens";
}

// These mark points of one schedule, and mean nothing in the next.
bool ShapesSchedule(std::string_view key) {
  return IsAmong(key, {"optimizer.warmup_", "optimizer.decay_", "optimizer.wsd_decay_s"}) &&
         key != "optimizer.wsd_decay_style";
}

// Empty if a phase may set it.
std::string_view WhyFixed(const Key& key) {
  if (key.effect == Effect::kModel || IsAmong(key.name, {"model.mtp.layers", "model.layer_types"}))
    return "all phases train the same weights";
  if (IsAmong(key.name,
              {"model.init_std", "model.moe.router_init", "checkpoint.init_from", "checkpoint.branch_from"}))
    return "a phase starts from the one before";
  if (IsAmong(key.name, {"optimizer.kind", "optimizer.frozen", "optimizer.muon.exclude"}))
    return "the optimizer's state goes on from phase to phase";
  if (IsAmong(key.name, {"train.seed", "data.split", "data.eval_mode"}))
    return "all phases share one sample order, and hold out the same text";
  if (IsAmong(key.name,
              {"cluster.", "job.", "capture.", "checkpoint.dir", "checkpoint.margin_seconds",
               "train.deterministic", "parallel.timeout_seconds", "log.tensorboard_dir", "data.cache_dir"}))
    return "one job runs all phases";
  return "";
}

bool Sets(const PhaseLayer& phase, const std::string& key) { return phase.changes.settings.contains(key); }

bool AreAlike(const Location& a, const Location& b) {
  return std::tie(a.file, a.line, a.column, a.line_text) == std::tie(b.file, b.line, b.column, b.line_text);
}

bool AreAlike(const Diagnostic& a, const Diagnostic& b) {
  return a.message == b.message && AreAlike(a.location, b.location);
}

bool IsSupplied(const Layer& layer, const std::string& key) {
  const auto found = layer.settings.find(key);
  return found != layer.settings.end() && found->second.supplied;
}

class PhaseResolver {
 public:
  PhaseResolver(const Stack& stack, Diagnostics& diagnostics) : stack_(stack), diagnostics_(diagnostics) {
    names_.add_names("1");
    for (const PhaseLayer& phase : stack.phases) names_.add_names(phase.name);
    const auto sets_schedule = [](const PhaseLayer& phase) { return Sets(phase, "optimizer.schedule"); };
    first_schedule_ = 1 + (std::ranges::find_if(stack.phases, sets_schedule) - stack.phases.begin());
  }

  std::optional<Config> Run() {
    Add(stack_.merged);
    for (const PhaseLayer& phase : stack_.phases) Add(NextLayer(phase));
    ReportFindings();
    if (HasErrors(diagnostics_)) return std::nullopt;
    ShareSampleOrder(configs_);
    ShareEvaluation(configs_, sets_eval_steps_);
    Config first = std::move(configs_.front());
    first.later_phases.assign(std::make_move_iterator(configs_.begin() + 1),
                              std::make_move_iterator(configs_.end()));
    return first;
  }

 private:
  struct Resolved {
    KeyTable table;
    Layer layer;
    Diagnostics found;
  };

  pb::Phase PhaseAt(size_t index) const {
    pb::Phase phase = names_;
    phase.set_index(index);
    return phase;
  }

  // While none has failed, `configs_` has one for each.
  bool IsSound() const { return configs_.size() == phases_.size(); }

  void Add(Layer layer) {
    const size_t index = phases_.size();
    const bool was_sound = IsSound();
    Resolved& phase = phases_.emplace_back();
    phase.layer = std::move(layer);
    const bool shares_schedule = first_schedule_ > 1 && index < first_schedule_;
    std::optional<Config> config =
        Resolve(phase.table, stack_.name, phase.layer, phase.found, shares_schedule);
    if (!config || !was_sound) return;
    *config->settings.mutable_phase() = PhaseAt(index);
    pb::LearningRate& rate = *config->settings.mutable_optimizer()->mutable_rate();
    rate.set_peak_is_reached(IsSupplied(phase.layer, "optimizer.lr"));
    rate.set_initial_is_reached(IsSupplied(phase.layer, "optimizer.warmup_start_lr"));
    configs_.push_back(*std::move(config));
    sets_eval_steps_.push_back(index > 0 && Sets(stack_.phases[index - 1], "train.eval_steps"));
    if (index > 0) RequireSameModel(phase);
    if (index < stack_.phases.size()) RequireRampUpWithin(configs_.back(), phase.found);
    if (shares_schedule && index + 1 == first_schedule_) ShareSchedule(configs_, diagnostics_);
  }

  // Its own keys, without those that it may not set.
  Layer AllowedChanges(const PhaseLayer& phase, int precedence) {
    Layer changes;
    for (auto [name, setting] : phase.changes.settings) {
      const std::string_view why = WhyFixed(*phases_.front().table.Find(name));
      const bool lacks_schedule = ShapesSchedule(name) && !Sets(phase, "optimizer.schedule");
      setting.precedence += precedence;
      if (why.empty() && !lacks_schedule) {
        changes.settings.emplace(name, std::move(setting));
      } else if (setting.value && lacks_schedule) {
        diagnostics_.push_back(
            {.location = setting.location,
             .code = "not-in-phase",
             .message = fmt::format("`{}` needs `optimizer.schedule` in the same phase", name),
             .hints = {"set that to give the phase a schedule of its own, or move this key to `[optimizer]`, "
                       "whose schedule spans the phases"}});
      } else if (setting.value) {
        diagnostics_.push_back(
            {.location = setting.location,
             .code = "not-in-phase",
             .message = fmt::format("a phase cannot change `{}`: {}", name, why),
             .hints = {fmt::format("set it under `[{}]`, for the whole run", TableOf(name))}});
      }
    }
    return changes;
  }

  Layer NextLayer(const PhaseLayer& phase) {
    const bool has_own_rate = phases_.size() >= first_schedule_;
    const int precedence = kPrecedenceOfPhase * static_cast<int>(phases_.size());
    Layer layer = phases_.back().layer;
    std::erase_if(layer.settings, [has_own_rate](const auto& entry) {
      const std::string& key = entry.first;
      return IsLength(key) || key.starts_with("train.ramp_up.") || (has_own_rate && ShapesSchedule(key));
    });
    layer.tables = {{"", phase.location}};
    const auto supply = [&](const std::string& key, std::optional<Value> value) {
      layer.settings[key] = {.value = std::move(value), .location = phase.location, .supplied = true};
    };
    if (std::ranges::none_of(phase.changes.settings,
                             [](const auto& entry) { return IsLength(entry.first); })) {
      diagnostics_.push_back({.location = phase.location,
                              .code = "missing-key",
                              .message = "a phase needs a length of its own",
                              .hints = {"add `train.steps`, `train.samples` or `train.tokens` to it"}});
      supply("train.steps", std::nullopt);
    }
    // A phase that follows another's own schedule, and has none, holds the rate.
    if (has_own_rate) supply("optimizer.schedule", std::string("constant"));
    if (has_own_rate && IsSound()) StartRate(phase, supply);
    // Its default follows the number of datasets, and every phase is to read the same samples.
    if (IsSound() && !layer.settings.contains("train.eval_steps") &&
        !configs_.back().settings.data().evaluated().empty())
      supply("train.eval_steps", configs_.back().spec.train.eval_steps);
    Overlay(phases_.front().table, AllowedChanges(phase, precedence), layer);
    return layer;
  }

  void StartRate(const PhaseLayer& phase, const auto& supply) {
    const double reached = RateReached(configs_);
    supply("optimizer.lr", reached);
    if (const auto own = phase.changes.settings.find("optimizer.lr"); own != phase.changes.settings.end()) {
      if (const std::optional<Value>& peak = own->second.value)
        supply("optimizer.warmup_start_lr", std::min(reached, std::get<double>(*peak)));
    } else if (reached == 0) {
      diagnostics_.push_back(
          {.severity = Severity::kWarning,
           .location = phase.location,
           .code = "zero-rate",
           .message =
               "this phase learns nothing: it starts from the rate that the one before reached, which is 0",
           .notes = {"a run that ended that phase early starts this one from the rate that it had then"},
           .hints = {"give it an `optimizer.lr`, or end the schedule before it at an `optimizer.min_lr`"}});
    }
  }

  // Some of the model's keys default to others that a phase may set.
  void RequireSameModel(Resolved& phase) const {
    for (const Key& key : phase.table.keys()) {
      const Value first = phases_.front().table.Find(key.name)->read();
      if (key.effect != Effect::kModel || (key.condition && !key.condition->holds()) || key.read() == first)
        continue;
      phase.found.push_back(
          {.location = phase.layer.tables.at(""),
           .code = "not-in-phase",
           .message =
               fmt::format("this phase makes `{}` {} instead of {}, and all phases train the same weights",
                           key.name, FormatValue(key.read()), FormatValue(first)),
           .hints = {fmt::format("set `{}` under `[{}]`, to a value that serves all phases", LeafOf(key.name),
                                 TableOf(key.name))}});
    }
  }

  // Whether a phase that has the key as it was written there finds nothing wrong with it.
  bool HasEffectSomewhere(const Diagnostic& warning) const {
    return std::ranges::any_of(phases_, [&warning](const Resolved& phase) {
      const auto is_there = [&](const auto& entry) {
        return AreAlike(entry.second.location, warning.location);
      };
      const auto is_same = [&](const Diagnostic& other) { return AreAlike(other, warning); };
      return std::ranges::any_of(phase.layer.settings, is_there) &&
             std::ranges::none_of(phase.found, is_same);
    });
  }

  // A fault that later phases inherit is reported once.
  void ReportFindings() {
    for (size_t index = 0; index < phases_.size(); ++index) {
      for (Diagnostic finding : phases_[index].found) {
        const auto is_same = [&](const Diagnostic& other) { return AreAlike(other, finding); };
        if (std::ranges::any_of(diagnostics_, is_same)) continue;
        if (finding.code == "no-effect" && HasEffectSomewhere(finding)) continue;
        if (index > 0) finding.notes.insert(finding.notes.begin(), "in " + DescribePhase(PhaseAt(index)));
        diagnostics_.push_back(std::move(finding));
      }
    }
  }

  const Stack& stack_;
  Diagnostics& diagnostics_;
  pb::Phase names_;
  size_t first_schedule_ = 0;  // The phases that the config's own schedule spans.
  std::deque<Resolved> phases_;
  std::vector<Config> configs_;
  std::vector<bool> sets_eval_steps_;
};

}  // namespace

std::optional<Config> ResolvePhases(const Stack& stack, Diagnostics& diagnostics) {
  return PhaseResolver(stack, diagnostics).Run();
}

}  // namespace mplan
