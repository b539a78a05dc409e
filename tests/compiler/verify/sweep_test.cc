// The verifier against its plain twin, on random layouts and on every small damage to a few.

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>

#include "compiler/compile.h"
#include "schema/bounds.h"
#include "schema/rank.h"
#include "support/error.h"
#include "tests/compiler/plans.h"
#include "tests/compiler/verify/expansion.h"

namespace mplan {
namespace {

// The standard's distributions differ between libraries, and its engines do not.
class Dice {
 public:
  explicit Dice(uint32_t seed) : engine_(seed) {}
  int Below(int limit) { return static_cast<int>(engine_() % limit); }
  bool OneIn(int times) { return Below(times) == 0; }
  template <typename T>
  T Of(std::initializer_list<T> choices) {
    return choices.begin()[Below(static_cast<int>(choices.size()))];
  }

 private:
  std::mt19937 engine_;
};

void SetRandomBlock(Dice& dice, const auto& set) {
  set("model.hidden", 64);
  set("model.heads", 8);
  set("model.seq_length", 32);
  set("model.kv_heads", dice.Of({1, 2, 8, 8}));
  set("model.tie_embeddings", dice.OneIn(2));
  set("model.bias", dice.OneIn(2));
  set("model.norm", dice.Of({"rmsnorm", "layernorm"}));
  set("model.activation", dice.Of({"swiglu", "gelu"}));
  set("model.position", dice.Of({"rope", "learned"}));
  set("model.hidden_dropout", dice.Of({0.0, 0.1}));
  set("model.attention_dropout", dice.Of({0.0, 0.1}));
}

void SetRandomPrecision(Dice& dice, const auto& set) {
  if (set("train.precision", dice.Of<std::string_view>({"fp32", "bf16", "fp16", "fp8"})) != "fp8") return;
  set("train.keep_fp8_weights", dice.OneIn(2));
  set("train.fp8_head", dice.OneIn(2));
  if (dice.OneIn(4)) {
    set("train.fp8_attention", true);
    set("model.head_size", 16);
  }
  set("train.fp8_recipe", dice.Of({"delayed", "blockwise"}));
  set("model.ffn_hidden", dice.Of({64, 512}));
}

std::string RandomLayout(Dice& dice) {
  std::string text;
  const auto set = [&text](const char* key, const auto& value) {
    text += fmt::format("{}={} ", key, value);
    return value;
  };
  const int tensor = set("parallel.tensor", dice.Of({1, 1, 2, 2, 4}));
  const int context = set("parallel.context", dice.Of({1, 1, 1, 2, 4}));
  const int pipeline = set("parallel.pipeline", dice.Of({1, 2, 2, 3, 4, 5}));
  const int data = dice.Of({1, 2, 3, 4});
  set("cluster.gpus_per_node", tensor * context * pipeline * data);
  const bool sequence = set("parallel.sequence", !dice.OneIn(3));
  set("parallel.tensor_overlap", sequence && dice.OneIn(3));
  set("parallel.context_inner", context > 1 ? dice.Of({1, 2, context}) : 1);
  set("parallel.order", dice.Of({"tp-cp-ep-dp-pp", "tp-cp-ep-pp-dp"}));
  if (set("parallel.distributed_optimizer", !dice.OneIn(4))) {
    set("parallel.optimizer_instances", dice.Of({1, 1, 2, data}));
    set("parallel.fsdp", dice.OneIn(2));
  }
  set("parallel.bucket_elements", dice.Of({1, 3000, 1000000}));

  const int chunks = set("parallel.virtual_stages", pipeline > 1 ? dice.Of({1, 1, 1, 2, 3}) : 1);
  if (chunks == 1) set("parallel.schedule", dice.Of({"1f1b", "zero-bubble"}));
  const bool in_v = chunks == 2 && dice.OneIn(2);
  if (in_v) set("parallel.schedule", "zb-v");
  const int group =
      chunks > 1 && !in_v ? set("parallel.micro_batch_group", pipeline + dice.Of({0, 0, 1, 3})) : 1;
  std::vector<int> layers(pipeline * chunks, 1);
  ++layers[dice.Below(pipeline * chunks)];
  if (pipeline > 1 && dice.OneIn(3)) {
    for (int* end : {&layers.front(), &layers.back()}) *end = dice.Below(3);
    set("parallel.stage_layers", fmt::format("{}", fmt::join(layers, ",")));
  }
  set("model.layers", std::accumulate(layers.begin(), layers.end(), 0));

  const int round = data * set("train.micro_batch", dice.Of({1, 2}));
  const int groups = chunks > 1 ? dice.Of({1, 2, 3, 7}) : dice.Of({1, 2, 3, 5, 8, 19});
  const bool ramps = groups > 1 && dice.OneIn(4);
  set("train.global_batch",
      round * (groups * group + (chunks > 1 && !ramps && dice.OneIn(3) ? pipeline : 0)));
  if (ramps) {
    text += fmt::format("train.ramp_up.start={0} train.ramp_up.increment={0} ", round * group);
    set("train.ramp_up.samples", round * group * groups * groups);
    set("train.steps", 100);
  }
  set("train.loss_chunk_tokens", dice.Of({8, 24, 8192, 8192}));
  set("train.offload_activations", dice.OneIn(4));
  set("optimizer.offload", dice.OneIn(4));
  // On a slow GPU, transfers are not worth overlapping.
  set("cluster.gpu_tflops", dice.Of({0.001, 1000.0}));
  // Only on a slow link are copy engines worth it.
  set("cluster.nvlink_gb_per_s", dice.Of({0.01, 450.0}));
  set("train.eval_steps", dice.Of({0, 2}));
  set("train.recompute", dice.Of({"none", "selective", "full", "auto"}));
  SetRandomPrecision(dice, set);

  if (set("optimizer.kind", dice.Of<std::string_view>({"adamw", "adamw", "muon"})) == "muon")
    set("optimizer.qk_clip", 100);
  if (dice.OneIn(3))
    set("optimizer.frozen", dice.Of({"embedding.*", "embedding.*,layers.0.*", "layers.*",
                                     "*norm.weight,*.down.weight", "[!f]*", "embedding.*,*norm.*"}));

  SetRandomBlock(dice, set);
  if (dice.OneIn(2)) {
    set("model.moe.experts", 12);
    set("model.moe.every", dice.Of({1, 2}));
    set("model.moe.balance_loss", dice.Of({0.0, 0.1}));
    set("parallel.expert", dice.Of({1, 2, data, data * context}));
    set("parallel.expert_tensor", dice.Of({1, tensor}));
    set("parallel.expert_dispatch", dice.Of({"all-to-all", "all-gather", "overlapped", "overlapped"}));
    if (dice.OneIn(3)) set("model.moe.capacity_factor", 1.25);
    if (set("model.moe.shared_ffn_hidden", dice.Of({0, 128})) > 0)
      set("model.moe.shared_gate", dice.OneIn(2));
  }
  return text;
}

// Checks that many of the layouts that the config stage accepts.
void ForRandomPlans(uint32_t seed, int count, int most_ranks,
                    const std::function<void(const pb::Plan&)>& check) {
  Dice dice(seed);
  for (int accepted = 0, tried = 0; accepted < count && !testing::Test::HasFailure(); ++tried) {
    ASSERT_LT(tried, 100 * count);
    const std::string layout = RandomLayout(dice);
    const std::optional<Config> config = TryTinyConfig(layout);
    if (!config || config->spec.cluster.Gpus() > most_ranks) continue;
    SCOPED_TRACE(layout);
    EXPECT_NO_THROW(check(Compile(*config, {.checks_passes = true})));
    ++accepted;
  }
}

TEST(RandomLayouts, AThousandCompileAndVerify) {
  ForRandomPlans(1, 1000, 1000, [](const pb::Plan& plan) { EXPECT_EQ(FaultOf(plan), ""); });
}

TEST(RandomLayouts, HoldOnEveryRankAndInFullExpansion) {
  ForRandomPlans(2, 60, 8, [](const pb::Plan& plan) {
    EXPECT_EQ(FaultOf(plan, {.every_rank = true}), "");
    // The expansion counts tokens, and cannot know where a router sends them.
    if (!plan.training().has_routing()) {
      EXPECT_EQ(FaultOfExpansion(plan), "");
    }
  });
}

class Sweep : public testing::TestWithParam<std::string> {
 protected:
  Sweep() {
    for (pb::Program& program : *good_.mutable_programs()) UnfoldTraining(good_, program);
  }

  const pb::Plan& good() const { return good_; }

  // Whether the verifier refuses the plan, as it must if the plain twin does.
  static bool Refused(const pb::Plan& plan, const std::string& damage) {
    try {
      CheckBounds(plan);
    } catch (const Error&) {
      return true;
    }
    const std::string fault = FaultOf(plan);
    EXPECT_EQ(FaultOf(plan, {.every_rank = true}).empty(), fault.empty()) << damage << ": " << fault;
    if (fault.empty()) {
      EXPECT_EQ(FaultOfExpansion(plan), "") << damage;
    }
    return !fault.empty();
  }

  // Calls `visit` with a fresh copy of the plan for each op.
  void ForEachOp(const std::function<void(pb::Plan&, pb::Block&, int, const std::string&)>& visit) const {
    for (int program = 0; program < good_.programs_size(); ++program) {
      for (int block = 0; block < good_.programs(program).blocks_size(); ++block) {
        const pb::Block& stored = good_.programs(program).blocks(block);
        for (int op = 0; op < stored.ops_size(); ++op) {
          pb::Plan plan = good_;
          visit(plan, *plan.mutable_programs(program)->mutable_blocks(block), op,
                fmt::format("op {} `{}` of `{}` in program {}", op, stored.ops(op).name(), stored.name(),
                            program));
        }
      }
    }
  }

 private:
  pb::Plan good_ = TinyPlan(GetParam());
};

TEST_P(Sweep, EveryDroppedOpIsCaught) {
  ASSERT_EQ(FaultOf(good()), "");
  ForEachOp([](pb::Plan& plan, pb::Block& block, int index, const std::string& place) {
    // Checksums change nothing that is trained, and the host finds a missing one at the first step.
    if (const std::string& name = block.ops(index).name();
        block.name() != "set-up" && (block.ops(index).has_checksum() || name.ends_with("checksums")))
      return;
    // A bucket without padding needs no zeros, which the twin confirms.
    const bool may_be_spare = block.name() == "set-up" && block.ops(index).has_zero();
    DropOp(block, index);
    if (Refused(plan, place)) {
      EXPECT_NE(FaultOfExpansion(plan), "") << place;
    } else {
      EXPECT_TRUE(may_be_spare) << place;
    }
  });
}

TEST_P(Sweep, ADroppedWaitIsCaughtExactlyWhenItMatters) {
  int caught = 0;
  ForEachOp([&caught](pb::Plan& plan, pb::Block& block, int index, const std::string& place) {
    auto& waits = *block.mutable_ops(index)->mutable_after();
    const std::vector<uint32_t> all(waits.begin(), waits.end());
    for (int wait = 0; wait < std::ssize(all); ++wait) {
      waits.Assign(all.begin(), all.end());
      waits.erase(waits.begin() + wait);
      if (!Refused(plan, place)) continue;
      ++caught;
      EXPECT_NE(FaultOfExpansion(plan), "") << place;
    }
  });
  EXPECT_EQ(caught > 0,
            FindFamily(good(), pb::DATA_CONTEXT) != nullptr || good().programs(0).host_arena_bytes() > 0);
}

TEST_P(Sweep, AWaitDroppedFromACallIsCaughtExactlyWhenItMatters) {
  int dropped = 0;
  for (int program = 0; program < good().programs_size(); ++program) {
    const StoredCalls& calls = good().programs(program).training(0).warm_up();
    for (int call = 0; call < calls.size(); ++call) {
      for (int wait = 0; wait < calls[call].after_size(); ++wait) {
        pb::Plan plan = good();
        auto& waits = *UnfoldTraining(plan, *plan.mutable_programs(program))[call].mutable_after();
        waits.erase(waits.begin() + wait);
        const std::string place = fmt::format("wait {} of call {} of program {}", wait, call, program);
        if (!Refused(plan, place)) continue;
        ++dropped;
        EXPECT_NE(FaultOfExpansion(plan), "") << place;
      }
    }
  }
  EXPECT_EQ(dropped > 4, good().programs_size() > 1) << dropped;
}

TEST_P(Sweep, EveryDroppedCallIsCaught) {
  for (int program = 0; program < good().programs_size(); ++program) {
    for (int call = 0; call < good().programs(program).training(0).warm_up_size(); ++call) {
      pb::Plan plan = good();
      DropCall(UnfoldTraining(plan, *plan.mutable_programs(program)), call);
      const std::string place = fmt::format("call {} of program {}", call, program);
      EXPECT_TRUE(Refused(plan, place)) << place;
      EXPECT_NE(FaultOfExpansion(plan), "") << place;
    }
  }
}

std::string DamageOp(pb::Program& program, Dice& dice) {
  // By op rather than by block, as most blocks are single transfers.
  std::vector<std::pair<pb::Block*, int>> places;
  for (pb::Block& block : *program.mutable_blocks()) {
    for (int index = 0; index < block.ops_size(); ++index) places.emplace_back(&block, index);
  }
  const auto [block, index] = places[dice.Below(static_cast<int>(places.size()))];
  pb::Op& op = *block->mutable_ops(index);
  const std::string place = fmt::format("op {} `{}` of `{}`", index, op.name(), block->name());
  const int other = std::clamp(index + dice.Of({-4, -2, -1, 1, 2, 4}), 0, block->ops_size() - 1);
  switch (dice.Below(6)) {
    case 0: MoveOp(*block, index, other); return fmt::format("{} moved to {}", place, other);
    case 1: InsertOp(*block, index + 1, op); return place + " doubled";
    case 2: op.set_when(static_cast<pb::Op::When>((op.when() + 1 + dice.Below(2)) % 3)); break;
    case 3:
      op.set_accumulation(static_cast<pb::Op::Accumulation>((op.accumulation() + 1 + dice.Below(2)) % 3));
      break;
    case 4: op.set_stream((op.stream() + 1 + dice.Below(2)) % 3); break;
    default:
      if (op.has_collective())
        op.mutable_collective()->set_kind(static_cast<pb::Collective::Kind>(dice.Below(4)));
      // Only a bucket's collectives have a right axis that the plan itself shows.
      if (op.has_collective() && (op.stream() == 1 || block->phases().empty()))
        op.mutable_collective()->set_axis(static_cast<pb::Axis>(dice.Below(pb::Axis_ARRAYSIZE)));
  }
  return place + " changed to " + op.ShortDebugString();
}

std::string DamageSchedule(pb::Program& program, Dice& dice) {
  StoredCalls& calls = *program.mutable_training(0)->mutable_warm_up();
  const int index = dice.Below(calls.size() - 1);
  pb::Call& call = calls[index];
  switch (dice.Below(6)) {
    case 0: SwapCalls(calls, index, index + 1); return fmt::format("call {} swapped with the next", index);
    case 1: InsertCall(calls, index, call); return fmt::format("call {} doubled", index);
    case 2: call.set_slot(dice.Below(static_cast<int>(program.slots()))); break;
    case 3: call.set_micro_batch(call.micro_batch() + dice.Of({-1, 1})); break;
    case 4: call.set_stream(dice.Below(4)); break;
    default: call.set_with_next(!call.with_next());
  }
  return fmt::format("call {} changed to {}", index, call.ShortDebugString());
}

std::string DamageMemory(pb::Program& program, Dice& dice) {
  pb::Buffer& moved = *program.mutable_buffers(dice.Below(program.buffers_size()));
  const pb::Buffer& target = program.buffers(dice.Below(program.buffers_size()));
  moved.set_offset(target.offset());
  if (dice.OneIn(4)) moved.set_lifetime(target.lifetime());
  return fmt::format("{} moved onto `{}`", moved.ShortDebugString(), target.name());
}

TEST_P(Sweep, RandomDamageThatPassesIsHarmless) {
  constexpr int kTrials = 150;
  Dice dice(3);
  int caught = 0;
  for (int trial = 0; trial < kTrials; ++trial) {
    pb::Plan plan = good();
    const int rank = dice.Below(WorldSize(plan));
    const bool alone = dice.OneIn(4);
    pb::Program& program = alone ? OwnProgram(plan, rank)
                                 : *plan.mutable_programs(static_cast<int>(plan.placement().programs(rank)));
    const std::string damage = dice.Of({DamageOp, DamageOp, DamageSchedule, DamageMemory})(program, dice);
    caught += Refused(plan, fmt::format("on rank {}{}, {}", rank, alone ? " alone" : "", damage)) ? 1 : 0;
  }
  EXPECT_GT(caught, kTrials / 3);
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, Sweep,
    testing::Values(
        "model.layers=1 train.global_batch=6 train.eval_steps=1 train.recompute=selective",
        "model.layers=2 train.global_batch=2 optimizer.offload=true train.offload_activations=true "
        "train.recompute=full",
        "cluster.gpus_per_node=8 parallel.tensor=2 parallel.pipeline=2 parallel.tensor_overlap=true "
        "model.tie_embeddings=true model.bias=true train.global_batch=6 cluster.nvlink_gb_per_s=0.01",
        "cluster.gpus_per_node=4 parallel.context=2 parallel.optimizer_instances=2 model.layers=1 "
        "parallel.bucket_elements=3000 train.precision=fp32 train.eval_steps=1",
        "cluster.gpus_per_node=4 parallel.tensor=2 parallel.sequence=false model.kv_heads=1 model.layers=1 "
        "parallel.distributed_optimizer=false model.position=learned",
        "cluster.gpus_per_node=4 parallel.fsdp=true parallel.optimizer_instances=2 model.layers=1 "
        "parallel.bucket_elements=3000 train.global_batch=12 train.eval_steps=1",
        "cluster.gpus_per_node=4 parallel.pipeline=2 parallel.virtual_stages=2 model.layers=4 "
        "train.global_batch=12",
        "cluster.gpus_per_node=4 parallel.tensor=2 optimizer.kind=muon optimizer.offload=true model.layers=1 "
        "optimizer.frozen=embedding.* train.global_batch=4",
        "cluster.gpus_per_node=3 parallel.pipeline=3 parallel.schedule=zero-bubble model.layers=3 "
        "train.global_batch=6",
        "cluster.gpus_per_node=2 parallel.pipeline=2 parallel.schedule=zb-v model.layers=4 "
        "train.global_batch=4 train.recompute=selective"),
    [](const auto& named) { return std::to_string(named.index); });

}  // namespace
}  // namespace mplan
