#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <vector>

#include "runtime/device/device.h"

namespace mplan {

// Where a rank has got to, for hang reports. The device itself leaves the marks, in host memory, so
// another thread can read them even when every call to CUDA would block.
class Progress {
 public:
  struct Place {
    std::string activity;  // "opening the datasets"
    bool awaits_others = false;
  };
  struct Reading {
    Place place;
    uint64_t stamp = 0;  // Changes whenever the rank moves on.
  };

  // The mark that ends an op, or a run of blocks, after which the host's place counts again.
  static constexpr int kIdle = 0;
  static constexpr int kNoMicroBatch = -1;

  // Says what the host does from now on.
  void Enter(Place place);

  // Comes before any mark is left.
  void Attach(Device& device);
  // Before the device is closed. Its marks end with it.
  void Detach();
  // Returns a mark. A block's activity is its name, in backquotes.
  int Add(Place place);
  // Enqueues a block's mark on the main stream.
  void MarkBlock(int mark, int micro_batch = kNoMicroBatch);
  // Enqueues an op's mark on the plan's stream of that index. A graph can hold it.
  void MarkOp(int mark, int index, Stream stream) const;

  Reading Read() const;

 private:
  mutable std::mutex mutex_;
  std::vector<Place> places_ = {{.activity = "starting"}};  // By mark.
  uint64_t moves_ = 0;
  Device* device_ = nullptr;
  uint64_t* block_ = nullptr;
  uint64_t* ops_ = nullptr;  // By stream.
};

}  // namespace mplan
