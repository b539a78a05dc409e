#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "support/error.h"

namespace mplan {

// Where a sample's tokens lie.
struct SampleOrigin {
  std::string dataset;             // Its files' common prefix. Empty for synthetic tokens.
  std::vector<int64_t> documents;  // Counted from 0, in those files.
};

// The samples of one split, in training order. Reading is safe from any thread.
class Samples {
 public:
  virtual ~Samples() = default;
  virtual int64_t size() const = 0;
  // Fills seq_length + 1 ids. Throws, naming the file, on a token beyond the vocabulary.
  virtual void Read(int64_t index, std::span<int32_t> tokens) const = 0;
  // Where the sample comes from, as a place in `data.paths`.
  virtual int32_t DatasetOf(int64_t /*index*/) const { return 0; }
  // Only of training samples.
  virtual SampleOrigin OriginOf(int64_t /*index*/) const { return {}; }
};

struct SampleFormat {
  int64_t seq_length = 0;
  int64_t vocab = 0;
  uint32_t seed = 0;
};

inline void CheckSampleIndex(const Samples& samples, int64_t index) {
  if (index < 0 || index >= samples.size()) {
    throw Error("the run asks for sample {} of a split that has {}", index, samples.size());
  }
}

}  // namespace mplan
