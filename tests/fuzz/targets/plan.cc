// A plan's file. The hash would stop every mutation, so it is made to match.
#include <array>
#include <cmath>
#include <limits>
#include <vector>

#include "compiler/ir/print.h"
#include "compiler/migrate/migration.h"
#include "compiler/verify/verify.h"
#include "schema/phases.h"
#include "schema/plan_file.h"
#include "schema/rank.h"
#include "support/error.h"
#include "support/hash.h"
#include "tests/fuzz/driver/plan_readers.h"
#include "tests/fuzz/driver/target.h"

namespace mplan::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

uint64_t NearOrExtreme(uint64_t value, Random& random) {
  const std::array<uint64_t, 13> values = {
      0,         1,         random() % 64, value + 1, value - 1,         value * 2, value / 2,
      INT32_MAX, 1U << 31U, UINT32_MAX,    INT64_MAX, uint64_t{1} << 63, UINT64_MAX};
  return PickFrom(values, random);
}

double ExtremeReal(Random& random) {
  constexpr std::array kValues = {
      0.0, -1.0, 0.5, 2.0, 1e-300, 1e30, 1e308, HUGE_VAL, std::numeric_limits<double>::quiet_NaN()};
  return PickFrom(kValues, random);
}

void ChangeValue(Message& message, const FieldDescriptor* field, Random& random,
                 const ByteMutator& mutate_bytes) {
  const Reflection& access = *message.GetReflection();
  const auto near = [&random]<typename T>(T value) { return static_cast<T>(NearOrExtreme(value, random)); };
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return access.SetInt32(&message, field, near(access.GetInt32(message, field)));
    case FieldDescriptor::CPPTYPE_INT64:
      return access.SetInt64(&message, field, near(access.GetInt64(message, field)));
    case FieldDescriptor::CPPTYPE_UINT32:
      return access.SetUInt32(&message, field, near(access.GetUInt32(message, field)));
    case FieldDescriptor::CPPTYPE_UINT64:
      return access.SetUInt64(&message, field, near(access.GetUInt64(message, field)));
    case FieldDescriptor::CPPTYPE_DOUBLE: return access.SetDouble(&message, field, ExtremeReal(random));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return access.SetFloat(&message, field, static_cast<float>(ExtremeReal(random)));
    case FieldDescriptor::CPPTYPE_BOOL:
      return access.SetBool(&message, field, !access.GetBool(message, field));
    case FieldDescriptor::CPPTYPE_ENUM: {
      const auto index = static_cast<int>(random() % field->enum_type()->value_count());
      return access.SetEnum(&message, field, field->enum_type()->value(index));
    }
    case FieldDescriptor::CPPTYPE_STRING: {
      std::string text = access.GetString(message, field);
      mutate_bytes(text);
      // Protobuf would refuse it for anything but UTF-8.
      for (char& c : text) c = static_cast<char>(c & 0x7f);
      return access.SetString(&message, field, text);
    }
    case FieldDescriptor::CPPTYPE_MESSAGE: access.MutableMessage(&message, field);
  }
}

void ChangeList(Message& message, const FieldDescriptor* field, Random& random) {
  const Reflection& access = *message.GetReflection();
  const int size = access.FieldSize(message, field);
  const auto any = [&] { return static_cast<int>(random() % size); };
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_UINT32 && random() % 2 == 0) {
    const auto value = static_cast<uint32_t>(NearOrExtreme(size, random));
    if (size == 0 || random() % 2 == 0) return access.AddUInt32(&message, field, value);
    return access.SetRepeatedUInt32(&message, field, any(), value);
  }
  if (field->message_type() != nullptr && random() % 2 == 0) {
    const Message* model = size > 0 ? &access.GetRepeatedMessage(message, field, any()) : nullptr;
    Message* added = access.AddMessage(&message, field);
    if (model != nullptr) added->CopyFrom(*model);
    return;
  }
  if (size == 0) return;
  access.SwapElements(&message, field, any(), size - 1);
  if (random() % 2 == 0) access.RemoveLast(&message, field);
}

// Walks down to a message at random, and changes one of its fields.
void Change(Message& message, Random& random, const ByteMutator& mutate_bytes) {
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> present;
  access.ListFields(message, &present);
  const int fields = message.GetDescriptor()->field_count();
  if (fields == 0) return;
  const FieldDescriptor* field = present.empty() || random() % 4 == 0
                                     ? message.GetDescriptor()->field(static_cast<int>(random() % fields))
                                     : PickFrom(present, random);
  // Most of a plan is in its programs' blocks.
  for (const FieldDescriptor* large : present) {
    if ((large->name() == "programs" || large->name() == "blocks") && random() % 2 == 0) field = large;
  }
  const int size = field->is_repeated() ? access.FieldSize(message, field) : 1;
  if (field->message_type() != nullptr && size > 0 && random() % 8 != 0) {
    return Change(field->is_repeated()
                      ? *access.MutableRepeatedMessage(&message, field, static_cast<int>(random() % size))
                      : *access.MutableMessage(&message, field),
                  random, mutate_bytes);
  }
  if (random() % 8 == 0) return access.ClearField(&message, field);
  if (field->is_repeated()) return ChangeList(message, field, random);
  ChangeValue(message, field, random, mutate_bytes);
}

}  // namespace

void Consume(const std::string& input) {
  const pb::PlanFile file = DecodePlanFile(input, "plan.pb");
  if (file.format_version() < kPlanFormatVersion) {
    Diagnostics diagnostics;
    if (!Migration(file, {.name = "plan.pb"}).Load(diagnostics)) throw Error("{}", Render(diagnostics.at(0)));
    return;
  }
  const pb::Plan plan = PlanIn(file, "plan.pb").plan;
  for (const pb::Plan* phase : PhasesOf(plan)) {
    Rank(*phase, WorldSize(*phase) - 1).program();
    Print(*phase);
    Verify(*phase);
    Describe(*phase);
  }
}

void Mutate(std::string& input, Random& random, const ByteMutator& mutate_bytes) {
  pb::PlanFile file;
  pb::Plan plan;
  if (random() % 20 == 0 || !file.ParseFromString(input)) return mutate_bytes(input);
  if (file.format_version() != kPlanFormatVersion || !plan.ParseFromString(file.plan())) {
    mutate_bytes(*file.mutable_plan());
    file.set_hash(Hash(file.plan()));
    input = file.SerializeAsString();
    return;
  }
  Change(plan, random, mutate_bytes);
  input = EncodePlan(plan);
}

}  // namespace mplan::fuzz
