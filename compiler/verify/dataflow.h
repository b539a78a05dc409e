#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "compiler/verify/accesses.h"
#include "compiler/verify/contents.h"

namespace mplan {

// Checks that every read finds what was last written through its own buffer, for its own
// micro-batch. So nothing is read before it is written, or after its bytes were given away.
//
// A history is what a slot holds after one sequence of blocks, and history 0 is the empty slot. Each block is
// checked once for each history that it meets. A slot is emptied when its owner changes.
class Dataflow {
 public:
  explicit Dataflow(const Rank& rank);

  void Run(const ResolvedBlock& block, const Call& call);
  // No slot's contents outlive a schedule.
  void EndSchedule();

 private:
  struct Slot {
    std::pair<int, uint32_t> owner = {-1, 0};  // Micro-batch and chunk.
    size_t history = 0;
  };
  void Check(const ResolvedBlock& block, Contents& slot);
  uint32_t ShareOf(const Access& access);
  bool Finds(const Access& access, const Contents& contents);
  void Write(const Access& access, Contents& contents);

  std::map<const pb::Tensor*, uint32_t> shares_;  // Each stands for a buffer in `Contents`.
  Contents lasting_;
  std::vector<Slot> slots_;
  std::vector<Contents> histories_ = {{}};
  std::map<std::pair<size_t, const ResolvedBlock*>, size_t> next_history_;
};

}  // namespace mplan
