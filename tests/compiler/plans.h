// Small plans, and ways to damage them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/config/config.h"
#include "compiler/verify/verify.h"

namespace mplan {

// tiny.toml under overrides that are separated by spaces. A later one replaces an earlier. A space
// within one is written as `~`.
std::optional<Config> TryTinyConfig(const std::string& overrides);
// These throw with the diagnostics if the config is refused.
Config TinyConfig(const std::string& overrides);
pb::Plan TinyPlan(const std::string& overrides = "");

// What the verifier says, which is nothing of a good plan.
std::string FaultOf(const pb::Plan& plan, VerifyOptions options = {});

// Gives one rank a copy of its program, to be altered without its peers'.
pb::Program& OwnProgram(pb::Plan& plan, int rank);

// Each of these finds the first of its name, and throws if there is none.
pb::Block& BlockNamed(pb::Program& program, std::string_view name);
pb::Buffer& BufferNamed(pb::Program& program, std::string_view name);
int OpNamed(const pb::Block& block, std::string_view name);
int CollectiveNamed(const pb::Block& block, std::string_view name);

// The waits between the other ops stay as they were.
void DropOp(pb::Block& block, int index);
void InsertOp(pb::Block& block, int index, pb::Op op);
void MoveOp(pb::Block& block, int from, int to);

using StoredCalls = google::protobuf::RepeatedPtrField<pb::Call>;

// Writes out the only training schedule, and returns its calls.
StoredCalls& UnfoldTraining(const pb::Plan& plan, pb::Program& program);
int CallOf(const pb::Program& program, std::string_view block, int micro_batch);
// The rest of its group of transfers stays a group.
void DropCall(StoredCalls& calls, int index);
void InsertCall(StoredCalls& calls, int index, pb::Call call);
void SwapCalls(StoredCalls& calls, int one, int other);

}  // namespace mplan
