#include "tests/compiler/plans.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "compiler/compile.h"
#include "compiler/pipeline/calls.h"
#include "support/error.h"

namespace mplan {
namespace {

ConfigSource TinySource(const std::string& overrides) {
  ConfigSource source{.name = "tests/compiler/tiny.toml"};
  std::istringstream words(overrides);
  for (std::string word; words >> word;) {
    std::ranges::replace(word, '~', ' ');
    source.overrides.push_back(word);
  }
  return source;
}

template <typename Items, typename Matches>
int IndexOf(const Items& items, std::string_view name, const Matches& matches) {
  const auto found = std::find_if(items.begin(), items.end(), matches);
  if (found == items.end()) throw Error("the test's plan has no `{}`", name);
  return static_cast<int>(found - items.begin());
}

template <typename Items>
int IndexOf(const Items& items, std::string_view name) {
  return IndexOf(items, name, [name](const auto& item) { return item.name() == name; });
}

template <typename Item>
void Insert(google::protobuf::RepeatedPtrField<Item>& items, int index, Item item) {
  items.Add(std::move(item));
  std::rotate(items.pointer_begin() + index, items.pointer_end() - 1, items.pointer_end());
}

// `place` gives the new index of each awaited op. A wait for no earlier op is left out.
template <typename Place>
void Renumber(pb::Block& block, const Place& place) {
  for (int index = 0; index < block.ops_size(); ++index) {
    pb::Op& op = *block.mutable_ops(index);
    const std::vector<int> awaited(op.after().begin(), op.after().end());
    op.clear_after();
    for (const int old : awaited) {
      if (place(old) >= 0 && place(old) < index) op.add_after(place(old));
    }
  }
}

// After a change of the list: `place` gives each old call's new index, and `old` undoes that.
template <typename Place, typename Old>
void Renumber(StoredCalls& calls, const Place& place, const Old& old) {
  for (int index = 0; index < calls.size(); ++index) {
    for (const uint32_t back : std::exchange(*calls[index].mutable_after(), {})) {
      const int awaited = place(old(index) - static_cast<int>(back));
      if (awaited >= 0 && awaited < index) calls[index].add_after(index - awaited);
    }
  }
}

}  // namespace

std::optional<Config> TryTinyConfig(const std::string& overrides) {
  Diagnostics ignored;
  return LoadConfig(TinySource(overrides), ignored);
}

Config TinyConfig(const std::string& overrides) {
  Diagnostics diagnostics;
  if (auto config = LoadConfig(TinySource(overrides), diagnostics)) return *std::move(config);
  std::string text;
  for (const Diagnostic& diagnostic : diagnostics) text += Render(diagnostic);
  throw Error("{}", text);
}

pb::Plan TinyPlan(const std::string& overrides) {
  return Compile(TinyConfig(overrides), {.checks_passes = true});
}

std::string FaultOf(const pb::Plan& plan, VerifyOptions options) {
  try {
    Verify(plan, options);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

pb::Program& OwnProgram(pb::Plan& plan, int rank) {
  pb::Program copy = plan.programs(static_cast<int>(plan.placement().programs(rank)));
  plan.mutable_placement()->set_programs(rank, plan.programs_size());
  return *plan.add_programs() = std::move(copy);
}

pb::Block& BlockNamed(pb::Program& program, std::string_view name) {
  return *program.mutable_blocks(IndexOf(program.blocks(), name));
}

pb::Buffer& BufferNamed(pb::Program& program, std::string_view name) {
  return *program.mutable_buffers(IndexOf(program.buffers(), name));
}

int OpNamed(const pb::Block& block, std::string_view name) { return IndexOf(block.ops(), name); }

int CollectiveNamed(const pb::Block& block, std::string_view name) {
  return IndexOf(block.ops(), name,
                 [name](const pb::Op& op) { return op.has_collective() && op.name() == name; });
}

void DropOp(pb::Block& block, int index) {
  int stand_in = index - 1;
  while (stand_in >= 0 && block.ops(stand_in).stream() != block.ops(index).stream()) --stand_in;
  block.mutable_ops()->DeleteSubrange(index, 1);
  Renumber(block, [&](int old) { return old == index ? stand_in : old - (old > index ? 1 : 0); });
}

void InsertOp(pb::Block& block, int index, pb::Op op) {
  Insert(*block.mutable_ops(), index, std::move(op));
  Renumber(block, [index](int old) { return old >= index ? old + 1 : old; });
}

void MoveOp(pb::Block& block, int from, int to) {
  pb::Op op = block.ops(from);
  block.mutable_ops()->DeleteSubrange(from, 1);
  Insert(*block.mutable_ops(), to, std::move(op));
  Renumber(block, [&](int old) {
    if (old == from) return to;
    const int without = old > from ? old - 1 : old;
    return without >= to ? without + 1 : without;
  });
}

StoredCalls& UnfoldTraining(const pb::Plan& plan, pb::Program& program) {
  const int micro_batches = *TrainingMicroBatchCounts(plan).begin();
  *program.mutable_training(0) = Unfolded(CallsFor(program.training(), micro_batches), micro_batches);
  return *program.mutable_training(0)->mutable_warm_up();
}

int CallOf(const pb::Program& program, std::string_view block, int micro_batch) {
  return IndexOf(program.training(0).warm_up(), block, [&](const pb::Call& call) {
    return program.blocks(static_cast<int>(call.block())).name() == block &&
           static_cast<int>(call.micro_batch()) == micro_batch;
  });
}

void DropCall(StoredCalls& calls, int index) {
  if (index > 0 && !calls[index].with_next()) calls[index - 1].set_with_next(false);
  int stand_in = index - 1;
  while (stand_in >= 0 && calls[stand_in].stream() != calls[index].stream()) --stand_in;
  calls.DeleteSubrange(index, 1);
  Renumber(
      calls, [&](int old) { return old == index ? stand_in : old - (old > index ? 1 : 0); },
      [index](int now) { return now + (now >= index ? 1 : 0); });
}

void InsertCall(StoredCalls& calls, int index, pb::Call call) {
  Insert(calls, index, std::move(call));
  Renumber(
      calls, [index](int old) { return old + (old >= index ? 1 : 0); },
      [index](int now) { return now - (now >= index ? 1 : 0); });
}

void SwapCalls(StoredCalls& calls, int one, int other) {
  calls.SwapElements(one, other);
  const auto swapped = [=](int index) {
    if (index == one) return other;
    return index == other ? one : index;
  };
  Renumber(calls, swapped, swapped);
}

}  // namespace mplan
