#pragma once

#include <array>
#include <deque>
#include <set>
#include <tuple>
#include <vector>

#include "compiler/verify/accesses.h"
#include "schema/bounds.h"

namespace mplan {

// Checks that calls which may run side by side share no bytes that one of them writes. Nor may they share a
// group, unless they are transfers that start together, since its members could then disagree on their order.
//
// Each pair of blocks is compared once, in one slot and in two.
class CallRaces {
 public:
  // Takes a schedule's calls in turn.
  void Run(const ResolvedBlock& block, const Call& call);
  void EndSchedule();

 private:
  struct Started {
    const ResolvedBlock* block = nullptr;
    Call call;
    int group = 0;  // The number of its group's first call.
  };

  void RequireAllAwaited(std::string_view fault) const;
  void CheckApart(const Started& earlier, const Started& later);

  std::vector<std::pair<int, int>> calls_;  // The stream and the group of each so far.
  bool in_group_ = false;
  std::array<std::deque<Started>, kMaxStreams> unawaited_;  // By side stream.
  std::set<std::tuple<const ResolvedBlock*, const ResolvedBlock*, bool, bool>> apart_;
};

}  // namespace mplan
