#include "schema/measurement.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <span>
#include <vector>

#include "schema/operands.h"
#include "schema/rank.h"
#include "schema/work.h"

namespace mplan {
namespace {

constexpr std::array<std::string_view, pb::Collective::Kind_ARRAYSIZE> kCollectiveNames = {
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all"};
constexpr std::array<std::pair<pb::DType, std::string_view>, 3> kTypeNames = {
    {{pb::F32, "fp32"}, {pb::BF16, "bf16"}, {pb::E4M3, "fp8"}}};
// Far beyond any real size or time, and small enough that no product of them overflows.
constexpr double kLargestNumber = 1e15;
constexpr double kLeastMicroseconds = 1e-3;
constexpr double kMostMembers = 1 << 24;

const pb::Tensor& TensorOf(const pb::Program& program, TensorId id) {
  return program.tensors(static_cast<int>(id));
}

pb::DType TypeOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op) {
  if (op.has_gemm() && IsFp8(TensorOf(program, op.gemm().a()).dtype())) return pb::E4M3;
  return plan.training().dtype() == pb::F32 ? pb::F32 : pb::BF16;
}

// The FLOPs give the one size that depends on the routing or on the mask.
void SetProductSizes(const pb::Program& program, const pb::Op& op, double flops, KernelShape& shape) {
  const auto rows = [&program](TensorId id) { return static_cast<double>(TensorOf(program, id).rows()); };
  const auto cols = [&program](TensorId id) { return static_cast<double>(TensorOf(program, id).cols()); };
  if (op.has_gemm()) {
    shape.rows = rows(op.gemm().out());
    shape.cols = cols(op.gemm().out());
    shape.depth = flops / (2 * shape.rows * shape.cols);
  } else if (op.has_grouped_gemm()) {
    shape.groups = cols(op.grouped_gemm().offsets()) - 1;
    shape.cols = cols(op.grouped_gemm().out());
    shape.depth = cols(op.grouped_gemm().x());
    shape.rows = flops / (2 * shape.groups * shape.cols * shape.depth);
  } else if (op.has_grouped_weight_gradient()) {
    shape.groups = cols(op.grouped_weight_gradient().offsets()) - 1;
    shape.rows = cols(op.grouped_weight_gradient().d_out());
    shape.cols = cols(op.grouped_weight_gradient().x());
    shape.depth = flops / (2 * shape.groups * shape.rows * shape.cols);
  } else {
    const bool forward = op.has_attention();
    const pb::AttentionShape& heads = forward ? op.attention().shape() : op.attention_backward().shape();
    shape.groups = static_cast<double>(heads.batch()) * heads.heads();
    shape.rows = rows(forward ? op.attention().out() : op.attention_backward().out()) / heads.batch();
    shape.depth = heads.head_size();
    shape.cols = flops / ((forward ? 2 : 5) * shape.groups * shape.rows * shape.depth);
  }
}

void SetOtherSizes(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, KernelShape& shape) {
  const pb::Tensor& first = TensorOf(program, GetOperand(op, OperandFields(op).front().descriptor));
  shape.rows = static_cast<double>(first.rows());
  shape.cols = static_cast<double>(first.cols());
  if (IsOnExpertRows(op) || op.has_exchange_rows()) shape.rows = std::min(shape.rows, EvenExpertRows(plan));
  if (op.has_exchange_rows()) {
    shape.groups = GroupSize(plan, pb::EXPERT_GROUP);
    shape.bytes = 2 * shape.rows * shape.cols * static_cast<double>(ElementBytes(first.dtype()));
  } else if (op.has_collective()) {
    shape.groups = GroupSize(plan, op.collective().axis());
    // Weights and gradients stay where they are.
    const int64_t copied =
        op.when() == pb::Op::ALWAYS ? SpanBytes(TensorOf(program, op.collective().out())) : 0;
    shape.bytes = 2 * static_cast<double>(copied);
  }
}

std::vector<std::string_view> WordsOf(std::string_view line) {
  std::vector<std::string_view> words;
  for (size_t start = line.find_first_not_of(' '); start != std::string_view::npos;) {
    const size_t end = line.find(' ', start);
    words.push_back(line.substr(start, end - start));
    start = line.find_first_not_of(' ', end);
  }
  return words;
}

// The words from `first` on, if they are kCount numbers of which the last is a time.
template <size_t kCount>
std::optional<std::array<double, kCount>> Numbers(std::span<const std::string_view> words, size_t first) {
  if (words.size() != first + kCount) return std::nullopt;
  std::array<double, kCount> numbers{};
  for (size_t i = 0; i < kCount; ++i) {
    const char* begin = words[first + i].data();
    const char* end = begin + words[first + i].size();
    const auto [stop, fault] = std::from_chars(begin, end, numbers.at(i));
    const bool in_range = numbers.at(i) >= 0 && numbers.at(i) <= kLargestNumber;
    if (stop != end || fault != std::errc() || !in_range) return std::nullopt;
  }
  if (numbers.back() < kLeastMicroseconds) return std::nullopt;
  return numbers;
}

}  // namespace

KernelShape ShapeOf(const pb::Plan& plan, const pb::Program& program, const pb::Op& op, bool accumulates) {
  const OpWork work = WorkOf(plan, program, op, accumulates);
  KernelShape shape{.op = std::string(KindName(op)), .type = TypeOf(plan, program, op), .bytes = work.bytes};
  if (work.flops > 0) {
    SetProductSizes(program, op, work.flops, shape);
  } else {
    SetOtherSizes(plan, program, op, shape);
  }
  // A lookup's gradient touches few rows, but the first micro-batch clears them all.
  if (op.has_embed_backward() && !accumulates)
    shape.bytes += static_cast<double>(SpanBytes(TensorOf(program, op.embed_backward().d_table())));
  return shape;
}

std::string FlavourOf(const pb::Program& program, const pb::Op& op, bool accumulates) {
  std::vector<std::string_view> words;
  const auto add = [&words](bool applies, std::string_view word) {
    if (applies) words.push_back(word);
  };
  if (op.has_gemm()) {
    add(op.gemm().transpose_a(), "transpose_a");
    add(op.gemm().transpose_b(), "transpose_b");
    add(op.gemm().fast_sums(), "fast_sums");
    add(TensorOf(program, op.gemm().out()).dtype() == pb::F32, "to_fp32");
    add(op.gemm().addend() != kNoTensor, "addend");
  } else if (op.has_collective()) {
    words = {CollectiveName(op.collective().kind()), AxisName(op.collective().axis())};
  } else {
    for (const Operand& operand : Operands(op)) {
      // A grouped GEMM adds its bias for nothing.
      add(operand.field->may_omit && operand.field->use != pb::SCRATCH && !op.has_grouped_gemm(),
          operand.name());
    }
  }
  const pb::AttentionShape& heads = op.attention_backward().shape();
  add(heads.kv_heads() < heads.heads(), "shared_kv");
  add(op.grouped_gemm().backward(), "backward");
  add(op.activation().function() == pb::GELU || op.activation_backward().function() == pb::GELU, "gelu");
  add(op.activation().function() == pb::GELU_TANH || op.activation_backward().function() == pb::GELU_TANH,
      "gelu_tanh");
  add(op.has_adam_w() && TensorOf(program, op.adam_w().mean()).dtype() != pb::F32, "rounded");
  // Elsewhere the total is small beside the other operands.
  add(accumulates && (op.has_gemm() || op.has_grouped_weight_gradient() || op.has_embed_backward()), "add");
  return words.empty() ? "plain" : fmt::format("{}", fmt::join(words, "+"));
}

std::string_view CollectiveName(pb::Collective::Kind kind) { return kCollectiveNames.at(kind); }

std::optional<pb::Collective::Kind> FindCollective(std::string_view name) {
  const auto* const found = std::ranges::find(kCollectiveNames, name);
  if (found == kCollectiveNames.end()) return std::nullopt;
  return static_cast<pb::Collective::Kind>(found - kCollectiveNames.begin());
}

std::string FormatLine(const KernelTime& time) {
  const KernelShape& shape = time.shape;
  const auto* const type =
      std::ranges::find(kTypeNames, shape.type, &decltype(kTypeNames)::value_type::first);
  return fmt::format("{} {} {} {:.10g} {:.10g} {:.10g} {:.10g} {:.0f} {:.6g}", shape.op, type->second,
                     time.flavour, shape.groups, shape.rows, shape.cols, shape.depth, shape.bytes,
                     1e6 * time.seconds);
}

std::string FormatLine(const CollectiveTime& time) {
  return fmt::format("{} {} {} {:.0f} {:.6g}", time.kind, time.members, time.nodes, time.bytes,
                     1e6 * time.seconds);
}

std::optional<KernelTime> ParseKernelTime(std::string_view line) {
  const std::vector<std::string_view> words = WordsOf(line);
  const auto numbers = Numbers<6>(words, 3);
  if (!numbers) return std::nullopt;
  const auto* const type = std::ranges::find(kTypeNames, words[1], &decltype(kTypeNames)::value_type::second);
  const auto [groups, rows, cols, depth, bytes, microseconds] = *numbers;
  if (type == kTypeNames.end() || groups < 1 || rows == 0 || cols == 0) return std::nullopt;
  return KernelTime{.shape = {std::string(words[0]), type->first, groups, rows, cols, depth, bytes},
                    .flavour = std::string(words[2]),
                    .seconds = microseconds / 1e6};
}

std::optional<CollectiveTime> ParseCollectiveTime(std::string_view line) {
  const std::vector<std::string_view> words = WordsOf(line);
  const auto numbers = Numbers<4>(words, 1);
  if (!numbers || (words[0] != kSend && !FindCollective(words[0]))) return std::nullopt;
  const auto [members, nodes, bytes, microseconds] = *numbers;
  const bool is_group = members >= 2 && members <= kMostMembers && nodes >= 1 && nodes <= members &&
                        members == std::floor(members) && nodes == std::floor(nodes);
  if (!is_group || bytes < 1) return std::nullopt;
  return CollectiveTime{.kind = std::string(words[0]),
                        .members = static_cast<int>(members),
                        .nodes = static_cast<int>(nodes),
                        .bytes = bytes,
                        .seconds = microseconds / 1e6};
}

}  // namespace mplan
