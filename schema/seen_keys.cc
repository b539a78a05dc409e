#include "schema/seen_keys.h"

#include <algorithm>
#include <cmath>

#include "schema/rank.h"
#include "schema/tensor.h"

namespace mplan {

double ExpectedKeys(double length, double window, double mean_document) {
  const double reach = window > 0 ? std::min(window, length) : length;
  // The first queries see fewer than the window holds.
  if (mean_document == 0) return reach * (1 - reach / (2 * length));
  // Each token is taken to end its document with the same chance. A key at the distance d is then seen with
  // the chance exp(-d / mean), by the share 1 - d / length of the queries. This is the integral over the
  // window.
  const double ended = -std::expm1(-reach / mean_document);
  return mean_document * (ended - (mean_document * ended - reach * (1 - ended)) / length);
}

// Recomputation and evaluation repeat a layer's forward op, but it has one backward op.
BatchFlops::BatchFlops(const pb::Plan& plan)
    : length_(plan.training().seq_length()), other_flops_(plan.training().flops_per_token()) {
  for (const pb::Program& program : plan.programs()) {
    for (const pb::Block& block : program.blocks()) {
      for (const pb::Op& op : block.ops()) {
        if (op.has_find_documents()) end_token_ = static_cast<int32_t>(op.find_documents().end_token());
        if (op.attention_backward().document_positions() == kNoTensor) continue;
        const pb::AttentionShape& shape = op.attention_backward().shape();
        double flops = 6.0 * shape.heads() * (shape.qk_size() + shape.v_size());
        for (const int axis : shape.head_axes()) flops *= GroupSize(plan, static_cast<pb::Axis>(axis));
        flops_per_key_[shape.window()] += flops;
      }
    }
  }
  const auto mean = static_cast<double>(plan.training().mean_document_length());
  for (const auto& [window, flops] : flops_per_key_)
    other_flops_ -= flops * ExpectedKeys(static_cast<double>(length_), window, mean);
}

double BatchFlops::PerToken(std::span<const int32_t> samples) const {
  if (!DependsOnDocuments()) return other_flops_;
  double of_attention = 0;
  double tokens = 0;
  for (; !samples.empty(); samples = samples.subspan(length_ + 1)) {
    for (std::span<const int32_t> rest = samples.first(length_); !rest.empty();) {
      const size_t size =
          std::min<size_t>(std::ranges::find(rest, end_token_) - rest.begin() + 1, rest.size());
      const auto document = static_cast<double>(size);
      for (const auto& [window, flops] : flops_per_key_)
        of_attention += flops * document * ExpectedKeys(document, window, 0);
      tokens += document;
      rest = rest.subspan(size);
    }
  }
  return other_flops_ + of_attention / tokens;
}

}  // namespace mplan
