#include "schema/plan_file.h"

#include <gmock/gmock.h>
#include <google/protobuf/unknown_field_set.h>
#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <utility>

#include "compiler/cost/memory.h"
#include "compiler/ir/print.h"
#include "compiler/report/report.h"
#include "schema/host_memory.h"
#include "schema/state.h"
#include "support/error.h"
#include "support/hash.h"
#include "tests/compiler/plans.h"

namespace mplan {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::StartsWith;

constexpr uint32_t kHuge = std::numeric_limits<uint32_t>::max();

pb::Plan GoodPlan() {
  return TinyPlan(
      "cluster.gpus_per_node=8 parallel.tensor=2 parallel.pipeline=2 model.kv_heads=1 "
      "model.tie_embeddings=true model.activation=gelu "
      "train.global_batch=16");
}

std::string Refusal(const std::string& bytes) {
  try {
    DecodePlan(bytes, "my.pb");
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(PlanFile, ComesBackAsItWasStored) {
  const pb::Plan plan = GoodPlan();
  const StoredPlan stored = DecodePlan(EncodePlan(plan), "my.pb");
  EXPECT_TRUE(stored.plan.SerializeAsString() == plan.SerializeAsString());
  EXPECT_EQ(stored.hash, Hash(plan.SerializeAsString()));
}

TEST(PlanFile, EveryTruncationIsRefused) {
  const std::string bytes = EncodePlan(TinyPlan("model.layers=1"));
  for (size_t length = 0; length < bytes.size(); ++length)
    ASSERT_THAT(Refusal(bytes.substr(0, length)),
                StartsWith(length < 7 ? "my.pb is not a plan" : "my.pb is truncated"))
        << length;
}

TEST(PlanFile, EveryAlteredByteIsRefused) {
  std::string bytes = EncodePlan(TinyPlan("model.layers=1"));
  for (size_t place = 0; place < bytes.size(); ++place) {
    const auto bit = static_cast<char>(1 << place % 8);
    bytes[place] ^= bit;
    ASSERT_THAT(Refusal(bytes), StartsWith("my.pb ")) << place;
    bytes[place] ^= bit;
  }
}

TEST(PlanFile, ALaterVersionIsRefused) {
  pb::PlanFile file;
  ASSERT_TRUE(file.ParseFromString(EncodePlan(GoodPlan())));
  file.set_format_version(kPlanFormatVersion + 1);
  EXPECT_THAT(Refusal(file.SerializeAsString()),
              ContainsRegex("my.pb has plan format [0-9]+, and this release reads up to"));
}

TEST(PlanFile, AnEarlierVersionIsRefusedWithItsMigration) {
  pb::PlanFile file = DecodePlanFile(EncodePlan(GoodPlan()), "my.pb");
  file.set_format_version(1);
  for (const auto& [name, command] : {std::pair("my.pb", "`mplan compile my.pb -o my.v2.pb`"),
                                      std::pair("a b/plan", "`mplan compile 'a b/plan' -o 'a b/plan.v2'`"),
                                      std::pair("-a.pb", "`mplan compile ./-a.pb -o ./-a.v2.pb`")}) {
    const std::string source = name;
    EXPECT_THAT([&] { PlanIn(file, source); }, testing::ThrowsMessage<Error>(HasSubstr(command)));
  }
}

// Each of these has a good hash, as a later release or a faulty tool would write it.
class Damaged : public testing::Test {
 protected:
  pb::Plan& plan() { return plan_; }
  pb::Program& program() { return *plan_.mutable_programs(0); }
  pb::Schedule& schedule() { return *program().mutable_training(0); }
  pb::Op& Op(const char* name, int later = 0) {
    pb::Block& block = BlockNamed(program(), "stage 0 forward");
    return *block.mutable_ops(OpNamed(block, name) + later);
  }
  pb::Op& Send() { return *BlockNamed(program(), "stage 0 send output").mutable_ops(0); }

  // Also makes the plan good again.
  void Expect(const std::string& words) {
    const std::string refusal = Refusal(EncodePlan(std::exchange(plan_, good_)));
    EXPECT_THAT(refusal, StartsWith("my.pb cannot be used: "));
    EXPECT_THAT(refusal, HasSubstr(words));
  }

 private:
  pb::Plan good_ = GoodPlan();
  pb::Plan plan_ = good_;
};

google::protobuf::UnknownFieldSet& Unknown(Message& message) {
  return *message.GetReflection()->MutableUnknownFields(&message);
}

TEST_F(Damaged, WhatALaterReleaseAdded) {
  Op("layers.0.activation").clear_kind();
  Unknown(Op("layers.0.activation")).AddLengthDelimited(99, "");
  Expect("Op `layers.0.activation` has field 99 of Op, which needs a later release");
  Unknown(*Op("layers.0.activation").mutable_activation()).AddVarint(50, 1);
  Expect("Op `layers.0.activation` has field 50 of Activation, which needs a later release");
  Op("layers.0.activation").mutable_activation()->set_function(static_cast<pb::Nonlinearity>(7));
  Expect("Op `layers.0.activation` has value 7 for `function`, which needs a later release");
  program().mutable_buckets(0)->add_summed_over(static_cast<pb::Axis>(77));
  Expect("Program `pipeline rank 0` has value 77 for `summed_over`");
  Unknown(*plan().mutable_optimizer()).AddVarint(50, 1);
  Expect("Plan `tiny` has field 50 of Optimizer");
  Op("layers.0.activation").clear_kind();
  Expect("op `layers.0.activation` is of a kind that this release does not know");
}

TEST_F(Damaged, Ranks) {
  plan().clear_placement();
  Expect("it has no ranks");
  plan().mutable_placement()->set_programs(3, 2);
  Expect("a rank runs program 2, which does not exist");
  plan().mutable_placement()->mutable_families(1)->set_ranks(0, 8);
  Expect("its tp groups misplace rank 8");
  plan().mutable_placement()->mutable_families(1)->set_size(3);
  Expect("its tp groups are not whole");
  plan().mutable_placement()->mutable_families(1)->mutable_ranks()->Truncate(6);
  Expect("its tp groups leave ranks out");
  plan().mutable_placement()->mutable_families(0)->set_axis(pb::TENSOR);
  Expect("its tp groups are listed twice");
}

TEST_F(Damaged, Memory) {
  BufferNamed(program(), "rope_table").set_offset(program().arena_bytes());
  Expect("buffer `rope_table` is empty, misaligned or outside the arena");
  BufferNamed(program(), "rope_table").set_bytes(INT64_MAX);
  Expect("buffer `rope_table` is empty, misaligned or outside the arena");
  program().set_slots(kHuge);
  program().set_slot_bytes(0);
  Expect("with 4294967295 slots is impossible");
  program().mutable_tensors(1)->set_buffer(kHuge);
  Expect("tensor 1 has no buffer");
  program().mutable_tensors(1)->set_rows(uint64_t{1} << 56);
  Expect("tensor 1 does not lie inside buffer `state`");
  program().mutable_tensors(static_cast<int>(FindState(program(), kLossTotal)))->set_offset(1);
  Expect("is misaligned in buffer `totals`");
}

TEST_F(Damaged, HostMemory) {
  BufferNamed(program(), "rope_table").set_space(pb::Buffer::HOST);
  Expect("buffer `rope_table` is empty, misaligned or outside the host arena");
  program().set_host_slot_bytes(1);
  Expect("a host arena of 0 bytes is impossible");
}

TEST(HostArena, CountsOnTheHostAlone) {
  const pb::Plan before = TinyPlan();
  pb::Plan plan = before;
  pb::Buffer& buffer = *plan.mutable_programs(0)->add_buffers();
  buffer.set_kind(pb::Buffer::OPTIMIZER);
  buffer.set_lifetime(pb::Buffer::RUN);
  buffer.set_space(pb::Buffer::HOST);
  buffer.set_bytes(1 << 30);
  plan.mutable_programs(0)->set_host_arena_bytes(1 << 30);
  EXPECT_EQ(Refusal(EncodePlan(plan)), "");
  EXPECT_EQ(MeasureArena(plan.programs(0)).optimizer, MeasureArena(before.programs(0)).optimizer);
  EXPECT_EQ(HeldHostBytes(plan, 0, 1, /*on_gpus=*/true),
            HeldHostBytes(before, 0, 1, /*on_gpus=*/true) + (1 << 30));
}

TEST_F(Damaged, NamedState) {
  *program().add_state() = program().state(0);
  Expect("a program has two states named");
  program().add_state()->set_tensor(1);
  Expect("a program has state without a name");
  program().mutable_state(0)->set_tensor(kHuge);
  Expect("of a program names no tensor");
  program().mutable_state(0)->set_tensor(Op("layers.0.activation").activation().x());
  Expect("does not last the run");
  program().clear_state();
  Expect("a program has no state named `step`");
  program().mutable_buckets(0)->mutable_state(1)->set_name(program().buckets(0).state(0).name());
  Expect("bucket 0 has two states named");
}

TEST_F(Damaged, Totals) {
  plan().set_reserve_bytes(INT64_MAX);
  Expect("bytes in reserve, which is out of range");
  plan().mutable_training()->mutable_phases(0)->set_steps(INT64_MAX);
  Expect("tokens to train on");
  plan().add_parameters()->set_rows(INT64_MAX);
  plan().mutable_parameters()->rbegin()->set_cols(2);
  Expect("parameters, which is out of range");
  plan().mutable_placement()->set_timeout_seconds(1e30);
  Expect("seconds as its timeout");
  plan().mutable_logging()->set_interval(UINT64_MAX);
  Expect("its `mplan.pb.Logging.interval` is out of range");
  plan().mutable_optimizer()->set_clip(std::numeric_limits<double>::quiet_NaN());
  Expect("its `mplan.pb.Optimizer.clip` is out of range");
}

TEST_F(Damaged, ASpareProgramIsNotTimed) {
  *plan().add_programs() = plan().programs(0);
  EXPECT_THAT([this] { Predict(plan()); }, testing::ThrowsMessage<Error>(HasSubstr("one program for each")));
}

TEST_F(Damaged, Buckets) {
  program().mutable_buckets(0)->mutable_state(0)->set_tensor(0);
  Expect("of bucket 0 names no tensor");
  program().mutable_buckets(0)->mutable_state(0)->set_tensor(program().buckets(0).state(1).tensor());
  Expect("buffer `bucket.0.variance` is not one bucket's own");
  program().mutable_buckets(0)->mutable_pieces(0)->set_parameter(kHuge);
  Expect("bucket 0 holds an unknown parameter");
  program().mutable_buckets(0)->mutable_pieces(0)->set_rows(kHuge);
  Expect("does not lie inside bucket 0");
  program().mutable_buckets(0)->mutable_pieces(1)->set_offset(0);
  Expect("overlaps the parameter before it in bucket 0");
}

TEST_F(Damaged, Ops) {
  Op("layers.0.activation").mutable_activation()->set_x(kHuge);
  Expect("op `layers.0.activation` has no tensor for `x`");
  Op("layers.0.activation").add_after(1000);
  Expect("op `layers.0.activation` awaits a later op");
  Op("layers.0.activation").set_stream(1000);
  Expect("op `layers.0.activation` is on stream 1000");
  Op("layers.0.rope", 3).mutable_copy()->set_sources(0, 1000);
  Expect("op `layers.0.rope` copies outside its tensors");
  Send().mutable_transfer()->set_peer(2);
  Expect("op `stage 0 send output` names no peer");
  Send().set_when(pb::Op::LAST_MICRO_BATCH);
  Expect("op `stage 0 send output` is not one message in a block of its own");
}

TEST_F(Damaged, Schedules) {
  schedule().mutable_body(0)->set_block(1000);
  Expect("a schedule calls block 1000");
  schedule().mutable_cool_down(0)->set_slot(2);
  Expect("in slot 2, which does not exist");
  schedule().mutable_cool_down(0)->set_micro_batch(kHuge);
  Expect("for micro-batch 4294967295");
  schedule().mutable_cool_down()->rbegin()->set_with_next(true);
  Expect("a schedule is cut short");
  plan().mutable_training()->mutable_phases(0)->set_samples(2);
  Expect("no schedule for 1 micro-batches");
  plan().mutable_training()->mutable_phases(0)->set_samples(1 << 30);
  Expect("a batch of 1073741824 is too large");
}

// Sets each integer field in turn, in the first and last item of each list, and puts it back.
void ForEachNumber(Message& message, uint64_t value, const std::function<void(const std::string&)>& visit) {
  const google::protobuf::Reflection& fields = *message.GetReflection();
  for (int index = 0; index < message.GetDescriptor()->field_count(); ++index) {
    const FieldDescriptor* field = message.GetDescriptor()->field(index);
    if (field->is_repeated()) {
      if (field->message_type() == nullptr || fields.FieldSize(message, field) == 0) continue;
      for (const int item : {0, fields.FieldSize(message, field) - 1})
        ForEachNumber(*fields.MutableRepeatedMessage(&message, field, item), value, visit);
    } else if (field->message_type() != nullptr) {
      if (fields.HasField(message, field))
        ForEachNumber(*fields.MutableMessage(&message, field), value, visit);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT32) {
      const uint32_t before = fields.GetUInt32(message, field);
      fields.SetUInt32(&message, field, value);
      visit(field->full_name());
      fields.SetUInt32(&message, field, before);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT64) {
      const uint64_t before = fields.GetUInt64(message, field);
      fields.SetUInt64(&message, field, value);
      visit(field->full_name());
      fields.SetUInt64(&message, field, before);
    }
  }
}

TEST_F(Damaged, AnyNumberIsRefusedOrCanBeReportedOn) {
  int refused = 0;
  for (const uint64_t value : {uint64_t{0}, uint64_t{3}, uint64_t{INT64_MAX}}) {
    ForEachNumber(plan(), value, [&](const std::string& field) {
      if (!Refusal(EncodePlan(plan())).empty()) {
        ++refused;
        return;
      }
      const auto report = [this] {
        // `dump` shows any plan that loads, and `explain` one that passes the proof.
        if (!FaultOf(plan()).empty()) return Print(plan());
        const Prediction prediction = Predict(plan());
        return Explain(plan(), prediction) + ExplainAsJson(plan(), prediction) + Print(plan());
      };
      EXPECT_NO_THROW(report()) << field;
    });
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace mplan
