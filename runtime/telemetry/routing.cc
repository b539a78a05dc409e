#include "runtime/telemetry/routing.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "schema/state.h"
#include "support/error.h"

namespace mplan {

RoutingRecord SummariseRouting(const pb::Routing& routing, std::span<const float> totals, double tokens,
                               int expert_ranks) {
  const size_t experts = routing.experts();
  const RouterColumns column{routing.experts()};
  const size_t columns = column.count();
  if (experts == 0 || totals.empty() || totals.size() != routing.layers() * columns) {
    throw Error("the plan has {} router totals, which do not suit {} layers of {} experts", totals.size(),
                routing.layers(), experts);
  }

  RoutingRecord record;
  double balance_loss = 0;
  double z_loss = 0;
  int64_t busiest = 0;
  int64_t idlest = 0;
  int64_t busiest_rank = 0;
  for (size_t layer = 0; layer < routing.layers(); ++layer) {
    const std::span<const float> row = totals.subspan(layer * columns, columns);
    std::vector<int64_t>& pairs = record.expert_tokens.emplace_back(experts);
    std::ranges::transform(row.first(experts), pairs.begin(), [](float sum) { return std::llround(sum); });
    busiest += std::ranges::max(pairs);
    idlest += std::ranges::min(pairs);
    std::vector<int64_t> by_rank(expert_ranks);
    for (size_t expert = 0; expert < experts; ++expert)
      by_rank[expert * expert_ranks / experts] += pairs[expert];
    busiest_rank += std::ranges::max(by_rank);
    record.dropped_tokens += std::llround(row[column.dropped()]);
    balance_loss += row[column.balance_loss()];
    z_loss += row[column.z_loss()];
  }

  const double routed_tokens = tokens * routing.layers();
  const double all_pairs = routed_tokens * routing.top_k();
  const double even_share = all_pairs / routing.experts();
  record.dropped_fraction = static_cast<double>(record.dropped_tokens) / all_pairs;
  record.load_max = static_cast<double>(busiest) / even_share;
  record.load_min = static_cast<double>(idlest) / even_share;
  if (expert_ranks > 1) record.rank_load_max = static_cast<double>(busiest_rank) * expert_ranks / all_pairs;
  if (routing.has_losses()) {
    record.balance_loss = balance_loss / routed_tokens;
    record.z_loss = z_loss / routed_tokens;
  }
  return record;
}

}  // namespace mplan
