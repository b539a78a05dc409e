// The hooks of a capture, by DMI's names: what each needs, and what its tensors become.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "schema/plan.pb.h"

namespace mplan {

using HookSet = std::set<pb::Hook>;

// What is recorded of a delivered tensor. But for a weight, each run of a sample's tokens has a record.
enum class RecordForm : uint8_t {
  kRows,        // The tokens' rows as they are.
  kIdRows,      // Likewise, widened from i32 to i64.
  kVector,      // One value a token.
  kMeanRow,     // The mean over the tokens.
  kMeanScalar,  // Likewise, of one column.
  kLoss,        // Likewise, and the count of tokens. A second column is 1 for those that have no loss.
  kCounts,      // The sum of i32 rows, as i64.
  kMatrix,
};

enum class HookPlace : uint8_t { kLayer, kExpertLayer, kHead, kHost };

struct HookInfo {
  struct Part {
    std::string_view act_name;  // Empty if the hook has no such part.
    RecordForm form{};
  };

  pb::Hook hook{};
  std::string_view name;
  HookPlace place{};
  std::array<Part, 2> parts;

  bool InLayers() const { return place == HookPlace::kLayer || place == HookPlace::kExpertLayer; }
  // Once a training step, not for each sample.
  bool OfStep() const { return place == HookPlace::kHost || parts[0].form == RecordForm::kMatrix; }
};

const HookInfo& InfoOf(pb::Hook hook);

// All that a user may type.
std::vector<std::string> HookNames();

// An item may hold several names between commas or spaces. Throws Error with the reason.
HookSet ReadHooks(std::span<const std::string> items);

// "a,b", or "none".
std::string JoinHooks(const HookSet& hooks, std::string_view separator = ",");

HookSet ToHooks(const google::protobuf::RepeatedField<int>& stored);
HookSet AllHooks(const pb::Capture& capture);
HookSet Common(const HookSet& some, const HookSet& others);

}  // namespace mplan
