#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/device/device.h"
#include "schema/work.h"

namespace mplan {

// Times every op of the latest training step. The device stamps the time before and after each, within
// the same graphs and streams as in a plain run.
class Profiler {
 public:
  struct Op {
    std::string name;
    std::string kind;
    std::string block;
    int stream = 0;
    OpWork work;
    const pb::Op* planned = nullptr;
    bool accumulates = false;
    bool communicates = false;
  };
  struct Span {
    const Op* op = nullptr;
    double start = 0;  // Seconds into the step.
    double seconds = 0;
  };
  struct Step {
    double seconds = 0;        // Of all of it, the stamps included.
    double stamp_seconds = 0;  // What the main stream's stamps took.
    std::vector<Span> spans;
  };

  Profiler(const Rank& rank, Device& device);

  void Watch(Op op, Kernel& kernel);
  void BeginStep() const;
  void EndStep() const;

  // Waits for the device.
  Step LatestStep() const;

 private:
  void Restart() const;
  std::vector<Stamp> Download() const;
  double MeasureStampSeconds() const;

  Device& device_;
  uint32_t* zero_;
  StampLog log_;
  double stamp_seconds_ = 0;
  std::vector<Op> ops_;
};

}  // namespace mplan
