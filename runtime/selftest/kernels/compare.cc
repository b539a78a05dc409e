#include "runtime/selftest/kernels/compare.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "runtime/kernels/cuda/binder.h"
#include "runtime/kernels/cuda/fallback.h"
#include "runtime/kernels/reference/reference.h"
#include "runtime/kernels/split_master.h"
#include "schema/operands.h"
#include "support/units.h"

namespace mplan {
namespace {

// Larger cases would keep the CPU's reference too long.
constexpr int64_t kMaxCpuReferenceBytes = 48 * kMiB;

// Of the relative error's norm: half a unit in the last place, or for fp32 what long sums lose.
double Tolerance(pb::DType type) {
  if (type == pb::BF16) return 0x1p-8;
  if (type == pb::F16) return 0x1p-11;
  return 1e-5;
}

std::string CompareValues(const std::vector<float>& ours, const std::vector<float>& theirs, double tolerance,
                          bool has_spare_rows) {
  double error_squares = 0;
  double squares = 0;
  double worst = 0;
  double largest = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    if (std::isinf(theirs[i]) && ours[i] == theirs[i]) continue;
    if (has_spare_rows && std::isnan(theirs[i]) && std::isnan(ours[i])) continue;
    const double error = std::abs(static_cast<double>(ours[i]) - theirs[i]);
    if (!std::isfinite(error))
      return fmt::format("element {} is {}, and the reference's is {}", i, ours[i], theirs[i]);
    error_squares += error * error;
    squares += static_cast<double>(theirs[i]) * theirs[i];
    worst = std::max(worst, error);
    largest = std::max<double>(largest, std::abs(theirs[i]));
  }
  // The second bound finds one wrong element among millions.
  if (error_squares <= tolerance * tolerance * squares && worst <= 4 * tolerance * largest) return "";
  return fmt::format(
      "the relative error is {:.2g} against a tolerance of {:.2g}, and one element is off by {:.2g} of the "
      "largest",
      std::sqrt(error_squares / squares), tolerance, worst / largest);
}

std::vector<float> Joined(const Case& c, TensorId remainders, const Image& image) {
  std::vector<float> values = c.Values(image, c.weights_of_remainders.at(remainders));
  std::ranges::transform(
      values, c.Values(image, remainders), values.begin(),
      [](float weight, float remainder) { return Join(weight, static_cast<int16_t>(remainder)); });
  return values;
}

std::string CompareTensor(const Case& c, TensorId id, const Image& ours, const Image& theirs,
                          const Expectation& expected, bool has_spare_rows) {
  const pb::DType type = c.tensor(id).dtype();
  if (type == pb::I16)
    return CompareValues(Joined(c, id, ours), Joined(c, id, theirs), Tolerance(pb::F32), has_spare_rows);
  if (type == pb::F32 || type == pb::BF16 || type == pb::F16) {
    const pb::DType rounding = std::ranges::count(expected.rounded_sums, id) > 0 ? c.dtype : type;
    return CompareValues(c.Values(ours, id), c.Values(theirs, id), expected.slack * Tolerance(rounding),
                         has_spare_rows);
  }
  for (int64_t row = 0; row < static_cast<int64_t>(c.tensor(id).rows()); ++row) {
    if (!std::ranges::equal(c.RowBytes(ours, id, row), c.RowBytes(theirs, id, row)))
      return fmt::format("row {} differs", row);
  }
  return "";
}

// Puts back what the case's outputs, or only its workspaces, held at the start.
void Restore(const Case& c, bool outputs_too, Image& image) {
  for (const pb::Op& op : c.ops()) {
    for (const Operand& operand : Operands(op)) {
      if (operand.field->use != pb::SCRATCH && !(outputs_too && operand.writes)) continue;
      for (int64_t row = 0; row < static_cast<int64_t>(c.tensor(operand.tensor).rows()); ++row) {
        const std::span<const std::byte> first = c.RowBytes(c.image, operand.tensor, row);
        std::ranges::copy(first, image.begin() + (first.data() - c.image.data()));
      }
    }
  }
}

std::string CompareOutputs(const Case& c, const Image& ours, const Image& theirs,
                           const Expectation& expected) {
  std::string faults;
  for (const pb::Op& op : c.ops()) {
    for (const Operand& operand : Operands(op)) {
      if (!operand.writes || operand.field->use == pb::SCRATCH ||
          std::ranges::count(expected.uncompared, operand.tensor) > 0)
        continue;
      const std::string fault =
          CompareTensor(c, operand.tensor, ours, theirs, expected, c.with_spare_rows.contains(op.name()));
      const pb::Tensor& tensor = c.tensor(operand.tensor);
      if (!fault.empty())
        faults += fmt::format("{}.{} [{}, {}]: {}. ", KindName(op), operand.name(), tensor.rows(),
                              tensor.cols(), fault);
    }
  }
  return faults;
}

bool SameBytes(const Image& a, const Image& b) { return std::memcmp(a.data(), b.data(), a.size()) == 0; }

}  // namespace

BoundCase::BoundCase(Device& gpu, const Case& c)
    : gpu_(gpu),
      case_(c),
      rank_(c.rank()),
      binding_{.rank = rank_, .arena = gpu.Allocate(std::ssize(c.image)), .accumulate = c.accumulate} {
  for (const pb::Op& op : c.ops()) {
    kernels_.push_back({c.bind ? c.bind(op, binding_) : gpu.Bind(op, binding_),
                        static_cast<int>(op.stream()),
                        {op.after().begin(), op.after().end()}});
  }
}

Image BoundCase::Run(bool as_graph) { return RunOnGpu(kernels_, as_graph); }

Image BoundCase::RunReference() {
  if (std::ssize(case_.image) > kMaxCpuReferenceBytes) {
    std::vector<StreamedKernel> references;
    for (const pb::Op& op : case_.ops()) references.push_back({gpu::BindFallback(op, binding_, 0, "")});
    return RunOnGpu(references, false);
  }
  Image image = case_.image;
  const Binding on_host{.rank = rank_, .arena = image.data(), .accumulate = case_.accumulate};
  for (const pb::Op& op : case_.ops()) BindReference(op, on_host).launch(nullptr);
  return image;
}

std::vector<std::string> BoundCase::Fallbacks() const {
  std::vector<std::string> reasons;
  reasons.reserve(kernels_.size());
  for (const StreamedKernel& streamed : kernels_) reasons.push_back(streamed.kernel.fallback);
  return reasons;
}

Image BoundCase::RunOnGpu(std::vector<StreamedKernel> kernels, bool as_graph) {
  const std::function<void()> work = gpu_.Sequence(std::move(kernels), as_graph);
  Image image(case_.image.size());
  gpu_.Copy(binding_.arena, case_.image.data(), std::ssize(image));
  work();
  gpu_.Copy(image.data(), binding_.arena, std::ssize(image));
  gpu_.Synchronize();
  return image;
}

// The binder is made on its first use, since a case may be built without a GPU.
void UseAmpereKernels(Case& c) {
  c.bind = [binder = std::make_shared<std::optional<gpu::Binder>>()](const pb::Op& op,
                                                                     const Binding& binding) {
    gpu::Binder& made = *binder ? **binder : binder->emplace(0, nullptr, gpu::TensorCores::kAmpere);
    return made.Bind(op, binding);
  };
}

std::string FallbackOf(const BoundCase& bound) {
  for (const std::string& reason : bound.Fallbacks()) {
    if (!reason.empty()) return "It took the fallback: " + reason;
  }
  return "";
}

std::string Faults(Device& gpu, const Case& c, const Expectation& expected) {
  BoundCase bound(gpu, c);
  for (const std::string& reason : bound.Fallbacks()) {
    if (reason.empty() == expected.fallback)
      return reason.empty() ? "It took the fast kernel." : "It took the fallback: " + reason;
  }
  Image ours = bound.Run(/*as_graph=*/!expected.fallback);
  std::string faults = CompareOutputs(c, ours, bound.RunReference(), expected);
  if (expected.repeats) {
    Image again = bound.Run();
    Restore(c, /*outputs_too=*/false, ours);
    Restore(c, /*outputs_too=*/false, again);
    if (!SameBytes(ours, again)) faults += "A second run gave other bits. ";
  }
  Restore(c, /*outputs_too=*/true, ours);
  if (!SameBytes(ours, c.image)) faults += "It wrote outside its outputs. ";
  return faults;
}

}  // namespace mplan
