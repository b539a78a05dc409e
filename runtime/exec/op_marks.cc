#include "runtime/exec/op_marks.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "schema/operands.h"
#include "schema/ops/traits.h"

namespace mplan {
namespace {

std::string NameOfCollective(const pb::Op& op) {
  static constexpr std::array<std::string_view, pb::Collective::Kind_ARRAYSIZE> kNames = {
      "all-reduce", "all-gather", "reduce-scatter", "all-to-all"};
  const std::string_view kind = op.has_collective() ? kNames.at(op.collective().kind()) : "exchange";
  return fmt::format("the {} `{}` over {}", kind, op.name(), AxisName(AxisOf(op)));
}

Progress::Place WaitingIn(const std::vector<std::string>& collectives) {
  return {.activity = fmt::format("waiting in {}", fmt::join(collectives, " or ")), .awaits_others = true};
}

// Takes those out of `running` that have ended once the kernels `after` have.
std::vector<std::string> TakeAwaited(std::vector<int>& running, const std::vector<int>& after,
                                     std::span<const pb::Op* const> ops) {
  std::vector<std::string> names;
  std::erase_if(running, [&](int index) {
    const auto follows = [&](int awaited) {
      return awaited >= index && ops[awaited]->stream() == ops[index]->stream();
    };
    if (std::ranges::none_of(after, follows)) return false;
    if (std::string name = NameOfCollective(*ops[index]); std::ranges::count(names, name) == 0)
      names.push_back(name);
    return true;
  });
  return names;
}

}  // namespace

void MarkOp(Progress& progress, const pb::Op& op, Kernel& kernel) {
  const int mark =
      progress.Add(TraitsOf(op).communicates() ? WaitingIn({NameOfCollective(op)})
                                               : Progress::Place{fmt::format("computing `{}`", op.name())});
  kernel.launch = [&progress, mark, index = static_cast<int>(op.stream()),
                   launch = kernel.launch](Stream stream) {
    progress.MarkOp(mark, index, stream);
    launch(stream);
    progress.MarkOp(Progress::kIdle, index, stream);
  };
}

bool IsMarkedOnGpu(const pb::Op& op) { return op.stream() == 0 && TraitsOf(op).communicates(); }

std::vector<StreamedKernel> MarkWaits(Progress& progress, std::vector<StreamedKernel> kernels,
                                      std::span<const pb::Op* const> ops) {
  const StreamedKernel model = {.kernel = {.capturable = kernels.front().kernel.capturable},
                                .block = kernels.front().block};
  std::vector<StreamedKernel> marked;
  std::vector<int> places;  // Of each kernel in `marked`.
  const auto moved = [&places](std::vector<int> after) {
    for (int& index : after) index = places[index];
    return after;
  };
  const auto add_mark = [&](int mark, const std::vector<int>& after) {
    StreamedKernel& added = marked.emplace_back(model);
    added.kernel.launch = [&progress, mark](Stream stream) { progress.MarkOp(mark, 0, stream); };
    added.after = moved(after);
  };
  std::vector<int> running;
  const auto await = [&](std::vector<int>& after) {
    const std::vector<std::string> awaited = TakeAwaited(running, after, ops);
    if (awaited.empty()) return;
    add_mark(progress.Add(WaitingIn(awaited)), {});
    add_mark(Progress::kIdle, std::exchange(after, {}));
  };
  for (int index = 0; index < std::ssize(kernels); ++index) {
    StreamedKernel& kernel = kernels[index];
    if (kernel.stream == 0) {
      await(kernel.after);
    } else if (TraitsOf(*ops[index]).communicates()) {
      running.push_back(index);
    }
    kernel.after = moved(kernel.after);
    places.push_back(static_cast<int>(marked.size()));
    marked.push_back(std::move(kernel));
  }
  std::vector<int> rest = running;
  await(rest);
  return marked;
}

}  // namespace mplan
