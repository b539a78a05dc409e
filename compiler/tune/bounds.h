// The least time and memory that a layout can take. They decide which layouts are worth compiling,
// and never which is best.
#pragma once

#include <map>
#include <vector>

#include "compiler/config/config.h"
#include "compiler/cost/hardware.h"
#include "compiler/ir/module.h"
#include "compiler/tune/part_cost.h"
#include "compiler/tune/sketch.h"

namespace mplan {

struct Bound {
  double seconds = 0;
  bool may_fit = false;
};

// For one family of layouts. It measures each kind of layer by compiling and timing a model with one of every
// kind, and the same with one more of that kind.
class FamilyBounds {
 public:
  // `config` has the family's shortest valid pipeline, and no FSDP. The hardware must outlive it.
  FamilyBounds(Config config, const Hardware& hardware);

  // The closer bound plays the layout's schedule, and takes a hundred times as long.
  Bound Of(const Layout& layout, bool closer);

 private:
  struct Parts {
    std::vector<PartCost> kinds;  // Of each distinct layer.
    PartCost ends;                // The embedding, the output head, and what does not grow with the layers.
  };

  PartCost MeasureModel(std::vector<LayerSpec> layers, Recompute recompute);
  const Parts& PartsWith(Recompute recompute);
  std::vector<PartCost> Stages(const Layout& layout, int64_t whole_layers);
  double OptimizerBytes(const Layout& layout, const PartCost& stage) const;
  double OffloadSeconds(const Layout& layout, const std::vector<PartCost>& stages) const;
  double StateBytes(const Layout& layout, const PartCost& stage) const;
  bool MayFit(const Layout& layout, const std::vector<PartCost>& stages,
              const std::vector<int64_t>& slots) const;
  StageSketch Sketch(const Layout& layout, const PartCost& stage) const;
  double MessageBytes(const Layout& layout) const;
  double TransferSeconds(const Layout& layout) const;

  Config config_;
  const Hardware& hardware_;
  std::vector<LayerSpec> distinct_;
  std::vector<size_t> kinds_;  // Each layer's place among those.
  ModelFlops flops_;
  std::map<int64_t, std::vector<int64_t>> balanced_;  // By the number of stages.
  double room_bytes_ = 0;                             // For an arena.
  std::map<Recompute, Parts> parts_;
};

}  // namespace mplan
