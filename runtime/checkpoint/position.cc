#include "runtime/checkpoint/position.h"

#include <algorithm>
#include <cmath>

#include "support/json_integer.h"

namespace mplan {
namespace {

using nlohmann::json;

json ToJson(const Leg& leg) {
  json sources = json::array();
  for (const Source& source : leg.sources) {
    sources.push_back({{"path", source.path},
                       {"fingerprint", source.fingerprint},
                       {"sequences", {source.sequences.begin, source.sequences.end}},
                       {"tokens", source.tokens},
                       {"weight", source.weight},
                       {"taken", source.taken}});
  }
  return {{"seq_length", leg.seq_length},
          {"seed", leg.seed},
          {"weighted", leg.weighted},
          {"cyclic", leg.cyclic},
          {"requested", leg.requested},
          {"consumed", leg.consumed},
          {"sources", sources}};
}

Leg ToLeg(const json& object) {
  Leg leg{.seq_length = ToCount(object.at("seq_length"), INT32_MAX),
          .seed = static_cast<uint32_t>(ToCount(object.at("seed"), UINT32_MAX)),
          .weighted = object.at("weighted"),
          .cyclic = object.at("cyclic")};
  if (leg.seq_length == 0) throw Malformed("its `seq_length` is 0");
  const int64_t most_samples = INT64_MAX / 2 / leg.seq_length;
  leg.requested = ToCount(object.at("requested"), most_samples);
  leg.consumed = ToCount(object.at("consumed"), most_samples);
  for (const json& source : object.at("sources")) {
    const json& sequences = source.at("sequences");
    const int64_t end = ToCount(sequences.at(1));
    leg.sources.push_back({.path = source.at("path"),
                           .fingerprint = source.at("fingerprint"),
                           .sequences = {ToCount(sequences.at(0), end), end},
                           .tokens = ToCount(source.at("tokens")),
                           .weight = source.at("weight"),
                           .taken = ToCount(source.at("taken"), leg.consumed)});
  }
  return leg;
}

int32_t ToSmallCount(const json& value) { return static_cast<int32_t>(ToCount(value, INT32_MAX)); }

// Overflows in a row take it below zero.
int32_t ToCredit(const json& value) {
  if (value.is_number_integer() && value > INT32_MIN && value <= INT32_MAX) return value;
  throw Malformed("its `overflow_credit` is out of range");
}

std::optional<double> RateIn(const json& object) {
  const auto rate = object.find("rate");
  return rate != object.end() ? std::optional(rate->get<double>()) : std::nullopt;
}

}  // namespace

int64_t ToCount(const json& value, int64_t most) {
  if (!IsCount(value, most)) throw Malformed("{} is no count", value.is_number() ? value.dump() : "a value");
  return value;
}

json ToJson(const Position& position) {
  json object = {{"step", position.step},
                 {"consumed_samples", position.consumed_samples},
                 {"consumed_tokens", position.consumed_tokens},
                 {"stretches", json::array()},
                 {"history", json::array()},
                 {"validation_samples", position.validation_samples},
                 {"owes_validation", position.owes_validation},
                 {"updates", position.updates},
                 {"trained_samples", position.trained_samples},
                 {"trained_tokens", position.trained_tokens}};
  for (const auto& [steps, samples, tokens] : position.stretches)
    object["stretches"].push_back({steps, samples, tokens});
  for (const Leg& leg : position.history) object["history"].push_back(ToJson(leg));
  if (position.rate) object["rate"] = *position.rate;
  if (!position.amax_history.empty()) object["fp8_levels"] = position.amax_history;
  if (const auto [mean, variance, steps, above] = position.norm_range; steps > 0)
    object["norm_range"] = {{"mean", mean}, {"variance", variance}, {"steps", steps}, {"above", above}};
  if (const auto& scale = position.loss_scale) {
    object["loss_scale"] = {{"scale", scale->scale},
                            {"clean_streak", scale->clean_streak},
                            {"overflow_credit", scale->overflow_credit},
                            {"stuck_steps", scale->stuck_steps}};
  }
  return object;
}

Position ToPosition(const json& object) {
  Position position{.step = ToCount(object.at("step")),
                    .consumed_samples = ToCount(object.at("consumed_samples")),
                    .consumed_tokens = ToCount(object.at("consumed_tokens")),
                    .validation_samples = ToCount(object.at("validation_samples")),
                    .owes_validation = object.at("owes_validation"),
                    .updates = ToCount(object.at("updates")),
                    .trained_samples = ToCount(object.at("trained_samples")),
                    .trained_tokens = ToCount(object.at("trained_tokens")),
                    .amax_history = object.value("fp8_levels", std::vector<float>{}),
                    .rate = RateIn(object)};
  for (const json& stretch : object.at("stretches")) {
    position.stretches.push_back({ToCount(stretch.at(0)), ToCount(stretch.at(1)), ToCount(stretch.at(2))});
    if (const auto [steps, samples, tokens] = position.stretches.back();
        std::min({steps, samples, tokens}) == 0)
      throw Malformed("one of its `stretches` is empty");
  }
  for (const json& leg : object.at("history")) position.history.push_back(ToLeg(leg));
  if (const auto range = object.find("norm_range"); range != object.end()) {
    position.norm_range = {.mean = range->at("mean"),
                           .variance = range->at("variance"),
                           .steps = static_cast<int32_t>(ToCount(range->at("steps"), kNormMemory)),
                           .above = static_cast<int32_t>(ToCount(range->at("above"), kNormMemory))};
  }
  if (const auto scale = object.find("loss_scale"); scale != object.end()) {
    position.loss_scale = {.scale = scale->at("scale"),
                           .clean_streak = ToSmallCount(scale->at("clean_streak")),
                           .overflow_credit = ToCredit(scale->at("overflow_credit")),
                           .stuck_steps = ToSmallCount(scale->at("stuck_steps"))};
  }
  return position;
}

json ToJson(const PhaseRecord& phase) {
  const auto counts = [](const Stretch& all) { return json::array({all.steps, all.samples, all.tokens}); };
  json object = {{"index", phase.index},
                 {"name", phase.name},
                 {"consumed", counts(phase.consumed)},
                 {"trained", counts(phase.trained)},
                 {"earlier_ends", phase.earlier_ends}};
  if (phase.rate) object["rate"] = *phase.rate;
  return object;
}

PhaseRecord ToPhaseRecord(const json& object, const Position& position) {
  const auto counts = [](const json& list, const Stretch& most) {
    return Stretch{ToCount(list.at(0), most.steps), ToCount(list.at(1), most.samples),
                   ToCount(list.at(2), most.tokens)};
  };
  std::vector<int64_t> ends;
  for (const json& step : object.at("earlier_ends")) ends.push_back(ToCount(step, position.step));
  return {.index = ToSmallCount(object.at("index")),
          .name = object.at("name"),
          .consumed = counts(object.at("consumed"),
                             {position.step, position.consumed_samples, position.consumed_tokens}),
          .trained = counts(object.at("trained"),
                            {position.updates, position.trained_samples, position.trained_tokens}),
          .earlier_ends = std::move(ends),
          .rate = RateIn(object)};
}

}  // namespace mplan
