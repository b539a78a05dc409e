#pragma once

#include <cstdint>
#include <vector>

#include "schema/tensor.h"

namespace mplan {

// How the members of an axis hold a value between them. Tokens are always split over the data and context
// ranks too, which no type repeats.
struct Sharding {
  enum Kind : uint8_t {
    kReplicated,  // Each has all of it.
    kRows,        // Each has some rows: of an activation, its tokens under sequence parallelism.
    kColumns,
    kPartial,  // The value is the sum of what they have.
  };

  // A packed tensor, such as the queries, keys and values, is split part by part. A member has its share
  // of each, one after another.
  struct Part {
    int64_t whole = 0;
    int64_t own = 0;
    bool operator==(const Part&) const = default;
  };

  Kind kind = kReplicated;
  pb::Axis axis = pb::AXIS_NONE;
  std::vector<Part> parts;  // Along the side that is split. Tokens have none.
  // Tokens are cut into this many equal chunks, and a member has a share of each. Each chunk can then travel
  // while another is multiplied.
  int64_t chunks = 1;

  static Sharding Partial(pb::Axis over) { return {.kind = kPartial, .axis = over}; }
  // That of another value with a row for each of the same tokens, and all its columns.
  Sharding OfTokens() const { return kind == kRows ? *this : Sharding{}; }
  // Every term of a sum gets the whole gradient.
  Sharding OfGradient() const { return kind == kPartial ? Sharding{} : *this; }

  bool operator==(const Sharding&) const = default;
};

// All that a pass may know of a value. The rows and columns are one rank's.
struct Type {
  pb::DType dtype = pb::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  Sharding sharding;
  // Of an FP8 value: what its elements are multiplied by, one number or one for each block.
  TensorId scale = kNoTensor;
  // Of a value whose rows are sorted by expert: where each expert's rows start, and last how many there are.
  // Only the device knows that count, and `rows` is its bound.
  TensorId offsets = kNoTensor;
  // Such rows have gone to the ranks of their experts, so the bound is that of the worst routing.
  bool dispatched = false;
  // Of a value that numbers sorted rows: the offsets of those.
  TensorId indexes = kNoTensor;
  int64_t indexed_rows = 0;  // How many it may number. 0: one for each of its elements.

  int64_t bytes() const { return rows * cols * ElementBytes(dtype); }
  // Another value with a row for each of the same tokens.
  Type PerToken(pb::DType element, int64_t width) const {
    return {element, rows, width, sharding.OfTokens()};
  }

  bool operator==(const Type&) const = default;
};

}  // namespace mplan
