// Each of these adds an op of a mixture of experts to a case, as those of ops.h do.
#pragma once

#include <vector>

#include "runtime/selftest/kernels/ops.h"

namespace mplan {

struct RouterSize {
  int64_t sequences = 1;
  int64_t seq_length = 1;
  int64_t experts = 1;
  int64_t top_k = 1;
  int64_t sharers = 1;  // The rank has one in so many tokens, in no order.

  int64_t places() const { return sequences * seq_length; }
  int64_t tokens() const { return places() / sharers; }
  int64_t pairs() const { return tokens() * top_k; }
};

pb::ChooseExperts& AddChooseExperts(Case& c, RouterSize size, Options options = {});
// The tokens choose among the first `popular` experts, or among all.
pb::AssignRows& AddAssignRows(Case& c, RouterSize size, int64_t popular = 0);
pb::Gate& AddGate(Case& c, RouterSize size, Options options = {});
pb::GateBackward& AddGateBackward(Case& c, RouterSize size, Options options = {});

struct PairsSize {
  Shape tokens;
  int64_t top_k = 1;
  int64_t dropped = 0;
  int64_t parts = 1;

  int64_t pairs() const { return tokens.rows * top_k; }
};

pb::Permute& AddPermute(Case& c, PairsSize size);
pb::Combine& AddCombine(Case& c, PairsSize size, Options options = {});
pb::CombineBackward& AddCombineBackward(Case& c, PairsSize size);

// Each sender has up to `most` rows for an expert. The case must have joined the EXPERT axis.
struct ArrivalsSize {
  int64_t senders = 1;
  int64_t own_experts = 1;
  int64_t most = 1;
};

pb::Regroup& AddRegroup(Case& c, ArrivalsSize size, int64_t cols);
pb::ExpertOffsets& AddExpertOffsets(Case& c, ArrivalsSize size);

struct GroupedSize {
  std::vector<int64_t> groups;  // The rows of each.
  int64_t inputs = 0;
  int64_t outputs = 0;
  int64_t spare_rows = 0;  // Beyond the last offset.
};

// Random sizes that add up to `rows`. The last group is about `skew` + 1 times the first.
std::vector<int64_t> RandomGroups(int64_t groups, int64_t rows, double skew = 0);

pb::GroupedGemm& AddGroupedGemm(Case& c, const GroupedSize& size, Options options = {});
pb::GroupedGemm& AddGroupedGemmBackward(Case& c, const GroupedSize& size);
pb::GroupedWeightGradient& AddGroupedWeightGradient(Case& c, const GroupedSize& size, Options options = {});

// An I32 [1, 1].
TensorId AddCount(Case& c, int64_t count);

// Both products and the weights' gradient.
void AddGroupedLayer(Case& c, const GroupedSize& size, Options options);
// A workspace that is too small for Hopper's kernels selects those for Ampere.
void ShrinkWorkspaces(Case& c);

struct Grouping {
  RouterSize router;
  int64_t groups = 1;
};

pb::SumRouter& AddSumRouter(Case& c, Grouping size, pb::SumRouter::Term term, bool bias);
// After the AssignRows that it counts.
void AddCountChoices(Case& c, Grouping size);

}  // namespace mplan
