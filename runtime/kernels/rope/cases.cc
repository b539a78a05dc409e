#include "runtime/kernels/rope/cases.h"

#include <cmath>

#include "runtime/selftest/kernels/table.h"

namespace mplan {

pb::RopeTable& AddRopeTable(Case& c, Shape shape) {
  pb::RopeTable& op = *c.AddOp().mutable_rope_table();
  op.set_out(c.Poisoned(shape));
  for (int i = 0; i < shape.cols; i += 2)
    op.add_frequencies(std::pow(1e4F, static_cast<float>(-i) / static_cast<float>(shape.cols)));
  return op;
}

pb::Rope& AddRope(Case& c, Shape shape, int heads, int head_size, Options options) {
  pb::Rope& op = *c.AddOp().mutable_rope();
  op.set_x(c.Normal(shape));
  op.set_positions(c.Ids(pb::I32, shape.rows, shape.rows));
  op.set_table(c.Normal(pb::F32, {shape.rows, head_size}, 0, 0.7F));
  op.set_out(options.in_place ? op.x() : c.Poisoned(shape));
  op.set_heads(heads);
  op.set_head_size(head_size);
  return op;
}

Checks RopeChecks() {
  return {
      {"rotary table", {pb::F32}, [](Case& c) { AddRopeTable(c, {4096, 128}); }},
      {"YaRN's table", {pb::F32}, [](Case& c) { AddRopeTable(c, {512, 64}).set_amplitude(1.35F); }},
      {"rotary positions", kAllTypes, [](Case& c) { AddRope(c, {72, 320}, 3, 64, {}); }},
  };
}

}  // namespace mplan
