#pragma once

#include <numeric>
#include <vector>

#include "runtime/selftest/kernels/compare.h"

namespace mplan {

struct PairsSize {
  Shape tokens;
  int64_t top_k = 1;
  int64_t dropped = 0;
  int64_t parts = 1;

  int64_t pairs() const { return tokens.rows * top_k; }
};

pb::Permute& AddPermute(Case& c, PairsSize size);
pb::Unpermute& AddUnpermute(Case& c, PairsSize size, Options options = {});
pb::UnpermuteBackward& AddUnpermuteBackward(Case& c, PairsSize size);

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
  int64_t tokens = 0;      // Above 0, an input is gathered from so many.

  int64_t UsedRows() const { return std::reduce(groups.begin(), groups.end()); }
  int64_t AllRows() const { return UsedRows() + spare_rows; }
};

TensorId Offsets(Case& c, const GroupedSize& size);
// Random values, and poison in the spare rows.
TensorId GroupedRows(Case& c, const GroupedSize& size, int64_t cols);
// Each row's token, if the size has any.
TensorId TokensOfRows(Case& c, const GroupedSize& size);

// Random sizes that add up to `rows`. The last group is about `skew` + 1 times the first.
std::vector<int64_t> RandomGroups(int64_t groups, int64_t rows, double skew = 0);

pb::GroupedGemm& AddGroupedGemm(Case& c, const GroupedSize& size, Options options = {});
pb::GroupedGemm& AddGroupedGemmBackward(Case& c, const GroupedSize& size);
// With tokens, it gathers its narrower operand, or with a bias `x`.
pb::GroupedWeightGradient& AddGroupedWeightGradient(Case& c, const GroupedSize& size, Options options = {});
// SwiGLU's result has `size.outputs` columns. With tokens, the rows have weights too.
pb::GroupedSwigluGemm& AddGroupedSwigluGemm(Case& c, const GroupedSize& size);
pb::GroupedSwigluGemmBackward& AddGroupedSwigluGemmBackward(Case& c, const GroupedSize& size);

// Both GEMMs and the weights' gradient.
void AddGroupedLayer(Case& c, const GroupedSize& size, Options options);

// The gradient of the rows' weights sums a GEMM's rounded results.
std::string GroupedFaults(Device& gpu, const Case& c);

}  // namespace mplan
