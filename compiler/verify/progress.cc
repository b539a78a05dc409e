#include "compiler/verify/progress.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>

#include "support/error.h"

namespace mplan {
namespace {

// Plays the sync points of all rank classes against each other. A class moves past one only together with all
// the classes that take part in it, so `next_` always describes a state that a real run can reach.
class Simulation {
 public:
  Simulation(const std::vector<RankClass>& classes, const std::vector<std::vector<SyncPoint>>& sync_points)
      : classes_(classes), sync_points_(sync_points), next_(classes.size()) {}

  void Run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank_class = 0; rank_class < std::ssize(classes_); ++rank_class) {
        while (
            !Current(rank_class).empty() &&
            (CommOf(Current(rank_class).front()).IsTransfer() ? Exchange(rank_class) : Collect(rank_class)))
          moved = true;
      }
    }
    for (int rank_class = 0; rank_class < std::ssize(classes_); ++rank_class) {
      if (!Current(rank_class).empty()) throw Error("deadlock:\n{}", ChainOfWaits(rank_class));
    }
  }

 private:
  // A collective, a group of transfers, or nothing once the class has finished.
  std::span<const SyncPoint> Current(int rank_class) const {
    const std::span<const SyncPoint> left = std::span(sync_points_[rank_class]).subspan(next_[rank_class]);
    const auto last = std::ranges::find(left, false, &SyncPoint::with_next);
    return {left.begin(), last == left.end() ? last : last + 1};
  }

  static const CommOp& CommOf(const SyncPoint& point) { return *point.op->comm; }

  // Of the tensor that is sent, or that a receive fills.
  static bool SameType(const SyncPoint& a, const SyncPoint& b) {
    const pb::Tensor& of_a = *a.op->accesses.front().tensor;
    const pb::Tensor& of_b = *b.op->accesses.front().tensor;
    return of_a.dtype() == of_b.dtype() && Elements(of_a) == Elements(of_b);
  }

  std::string Describe(int rank_class, const SyncPoint& point) const {
    return fmt::format("rank {} is at op `{}` of block `{}`, micro-batch {}", classes_[rank_class].first_rank,
                       point.op->op->name(), point.block->name(), point.micro_batch);
  }

  const std::vector<int>& Members(int rank_class, pb::Axis axis) const {
    return classes_[rank_class].group_classes.at(axis);
  }
  int Peer(int rank_class, const SyncPoint& point) const {
    return classes_[rank_class].Peer(CommOf(point).peer);
  }

  bool IsAtCollective(int rank_class, pb::Axis axis) const {
    return !Current(rank_class).empty() && !CommOf(Current(rank_class).front()).IsTransfer() &&
           CommOf(Current(rank_class).front()).axis == axis;
  }

  bool Collect(int rank_class) {
    const SyncPoint& point = Current(rank_class).front();
    const CommOp& own = CommOf(point);
    std::vector<int> members = Members(rank_class, own.axis);
    std::ranges::sort(members);
    members.erase(std::ranges::unique(members).begin(), members.end());
    if (!std::ranges::all_of(members, [&](int member) { return IsAtCollective(member, own.axis); }))
      return false;
    for (const int member : members) {
      const SyncPoint& other = Current(member).front();
      // Names tell apart two collectives of one size that have changed places.
      if (CommOf(other).kind != own.kind || !SameType(point, other) ||
          other.op->op->name() != point.op->op->name() || other.micro_batch != point.micro_batch) {
        throw Error("the collectives of a {} group do not match: {}, while {}", AxisName(own.axis),
                    Describe(rank_class, point), Describe(member, other));
      }
    }
    for (const int member : members) ++next_[member];
    return true;
  }

  // The other end of a transfer, among the peer's current ones. Messages between two ranks keep their order.
  const SyncPoint* OtherEnd(int rank_class, const SyncPoint& point) const {
    const int peer = Peer(rank_class, point);
    const CommOp::Kind kind = CommOf(point).kind;
    int earlier = 0;
    for (const SyncPoint* own = Current(rank_class).data(); own != &point; ++own) {
      if (Peer(rank_class, *own) == peer && CommOf(*own).kind == kind) ++earlier;
    }
    for (const SyncPoint& other : Current(peer)) {
      if (CommOf(other).IsTransfer() && Peer(peer, other) == rank_class && CommOf(other).kind != kind &&
          earlier-- == 0)
        return &other;
    }
    return nullptr;
  }

  // Groups of transfers finish together with all the groups that they touch.
  bool Exchange(int rank_class) {
    exchanging_.assign(1, rank_class);
    for (size_t i = 0; i < exchanging_.size(); ++i) {
      const int member = exchanging_[i];
      for (const SyncPoint& point : Current(member)) {
        const SyncPoint* other = OtherEnd(member, point);
        if (other == nullptr) return false;
        const int peer = Peer(member, point);
        if (CommOf(point).kind == CommOp::kSend) CheckMessage(member, point, peer, *other);
        if (std::ranges::count(exchanging_, peer) == 0) exchanging_.push_back(peer);
      }
    }
    for (const int member : exchanging_) next_[member] += Current(member).size();
    return true;
  }

  void CheckMessage(int sender, const SyncPoint& send, int receiver, const SyncPoint& receive) const {
    if (!SameType(send, receive) || send.micro_batch != receive.micro_batch ||
        send.boundary != receive.boundary) {
      throw Error("a message is not the one that its receiver expects: {}, while {}", Describe(sender, send),
                  Describe(receiver, receive));
    }
  }

  int Awaited(int rank_class) const {
    const SyncPoint& first = Current(rank_class).front();
    if (!CommOf(first).IsTransfer()) {
      const pb::Axis axis = CommOf(first).axis;
      return *std::ranges::find_if_not(Members(rank_class, axis),
                                       [&](int member) { return IsAtCollective(member, axis); });
    }
    const auto unmatched = std::ranges::find_if(
        Current(rank_class), [&](const SyncPoint& point) { return OtherEnd(rank_class, point) == nullptr; });
    return Peer(rank_class, unmatched != Current(rank_class).end() ? *unmatched : first);
  }

  std::string ChainOfWaits(int rank_class) const {
    std::vector<std::string> lines;
    for (std::vector<bool> seen(classes_.size()); !seen[rank_class]; rank_class = Awaited(rank_class)) {
      seen[rank_class] = true;
      if (Current(rank_class).empty()) {
        lines.push_back(fmt::format("  rank {} has finished", classes_[rank_class].first_rank));
        break;
      }
      lines.push_back(fmt::format("  {}, and waits for rank {}",
                                  Describe(rank_class, Current(rank_class).front()),
                                  classes_[Awaited(rank_class)].first_rank));
    }
    return fmt::format("{}", fmt::join(lines, "\n"));
  }

  const std::vector<RankClass>& classes_;
  const std::vector<std::vector<SyncPoint>>& sync_points_;
  std::vector<size_t> next_;
  std::vector<int> exchanging_;
};

}  // namespace

Boundary Boundaries::Next(const ResolvedBlock& block, const Call& call) {
  const pb::Block& stored = *block.block;
  if (RunsOnce(stored)) return {};
  Slot& slot = slots_[call.slot];
  const std::pair owner(call.micro_batch, stored.chunk());
  if (slot.owner != owner) slot = {.owner = owner};
  if (!IsTransfer(stored)) {
    slot.ran_forward |= stored.phases().find('F') != std::string::npos;
    slot.ran_backward |= stored.phases().find('B') != std::string::npos;
    return {};
  }
  const bool sends = block.ops.front().comm->kind == CommOp::kSend;
  const bool backward = sends ? slot.ran_backward : slot.ran_forward;
  if (std::exchange(slot.last_block.at(2 * int{sends} + int{backward}), call.block) > call.block) {
    throw Error("block `{}` is out of order among its stage's transfers for micro-batch {}", stored.name(),
                call.micro_batch);
  }
  return {.layers_before = stored.first_layer() + (sends != backward ? stored.layers() : 0),
          .backward = backward};
}

bool InvolvesOtherClasses(const CommOp& comm, const RankClass& rank_class) {
  if (comm.IsTransfer()) return true;
  const std::vector<int>& members = rank_class.group_classes.at(comm.axis);
  return std::ranges::adjacent_find(members, std::not_equal_to{}) != members.end();
}

void CheckProgress(const std::vector<RankClass>& classes,
                   const std::vector<std::vector<SyncPoint>>& sync_points) {
  Simulation(classes, sync_points).Run();
}

}  // namespace mplan
