#pragma once

#include <vector>

#include "compiler/cost/pipeline_time.h"
#include "compiler/pipeline/calls.h"
#include "compiler/tune/layouts.h"

namespace mplan {

// The least seconds that a stage's passes take for one micro-batch.
struct StageSketch {
  double forward = 0;
  double backward = 0;          // With the weight gradients.
  double weight_gradients = 0;  // What a zero-bubble schedule defers.
  double first_saving = 0;      // The first micro-batch does not read the gradients.
  double gather = 0;            // Beside the first forward pass.
  double reduce = 0;            // Beside the last backward pass.
};

// A layout's real schedule, over stand-ins for its blocks. It takes far less than compiling the layout.
class ScheduleSketch {
 public:
  ScheduleSketch(const Layout& layout, int micro_batches, double transfer_seconds, Transfers transfers);

  std::vector<int64_t> Slots() const;  // Of each pipeline rank.
  double Seconds(const std::vector<StageSketch>& stages) &&;

 private:
  bool defers_;
  int micro_batches_;
  int update_block_;
  std::vector<RankWork> work_;
};

}  // namespace mplan
