#pragma once

#include <string>
#include <vector>

#include "compiler/verify/distribution.h"
#include "compiler/verify/groups.h"

namespace mplan {

// Follows each bucket's gradients through a step: every micro-batch adds to every one, the sum is
// then reduced exactly once over the ranks that hold its parts, and the norm and the update each
// take it once after that.
//
// Which ranks hold its parts follows from how the weight is stored and from what the ops that add to it read,
// never from `summed_over`. All gradients of a bucket must agree on that.
//
// A fully sharded bucket's gradients are summed in short-lived whole copies. Each of those is followed as a
// bucket of one micro-batch, until it is reduced and added to the shard.
class Reductions {
 public:
  Reductions(const Rank& rank, Groups& groups);

  bool Concerns(const ResolvedOp& op) const;
  void BeginSchedule(int micro_batches);
  void Run(const ResolvedOp& op, Distribution inputs, int micro_batch);
  void EndTrainingSchedule() const;

 private:
  struct Sharding {
    bool sliced = false;         // Each tensor rank has other elements.
    bool partial = false;        // Each tensor rank has a part of the sum.
    bool tied = false;           // So has another stage.
    bool of_experts = false;     // Each member of the expert group has other elements.
    bool gradient_free = false;  // It stays out of the norm.
    bool operator==(const Sharding&) const = default;
  };
  struct Gradient {
    ByteRange bytes;
    const std::string* name = nullptr;
    Sharding sharding;
    int micro_batches_summed = 0;
  };
  struct Bucket {
    int index = 0;
    View whole;
    std::vector<Gradient> gradients;          // In order of their bytes in the whole.
    pb::Axis scattered_over = pb::AXIS_NONE;  // If it is fully sharded.
    bool is_copy = false;

    View valid;  // What the reductions so far have left to this rank.
    Axes reduced_over;
    int measured = 0;
    int updated = 0;
    bool cleared = false;

    pb::Axis ShardAxis() const { return scattered_over != pb::AXIS_NONE ? scattered_over : valid.axis; }
    void Restart();
  };

  void FindCopies();
  static void Pad(const Access& access, const Bucket& copy);
  void WriteShard(const ResolvedOp& op, const Access& access, int micro_batch, Bucket& bucket);

  void Sum(const ResolvedOp& op, const Access& access, Distribution inputs, int micro_batch,
           Bucket& bucket) const;
  void Reduce(const ResolvedOp& op, Bucket& bucket);
  void Consume(const ResolvedOp& op, const Access& access, Bucket& bucket);
  void RequireComplete(const Bucket& bucket) const;
  void RequireReduced(const Bucket& bucket);
  void RequireCountedOnce(const Bucket& bucket, float weight) const;

  const Rank& rank_;
  Groups& groups_;
  int micro_batches_ = 0;
  std::vector<Bucket> buckets_;        // The program's, then the copies.
  std::vector<int> bucket_of_buffer_;  // -1 for the other buffers.
};

}  // namespace mplan
