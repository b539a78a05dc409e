// How many keys attention's queries see, which decides its FLOPs. As in Megatron-LM, a query's own counts
// half.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "schema/plan.pb.h"

namespace mplan {

// The mean for a query, in sequences of this length. A window or a mean document length of 0 is none.
double ExpectedKeys(double length, double window, double mean_document);

// A model's FLOPs on the documents that a batch really holds. The plan's own figure assumes their lengths.
class BatchFlops {
 public:
  explicit BatchFlops(const pb::Plan& plan);

  bool DependsOnDocuments() const { return !flops_per_key_.empty(); }
  // Each sample has seq_length + 1 tokens.
  double PerToken(std::span<const int32_t> samples) const;

 private:
  int64_t length_;
  int32_t end_token_ = 0;
  double other_flops_;                        // For a token.
  std::map<uint32_t, double> flops_per_key_;  // Of the layers that keep to documents, by their window.
};

}  // namespace mplan
