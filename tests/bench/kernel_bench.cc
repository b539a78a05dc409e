// Times each GPU kernel at the shapes of two Llama models and a mixture of experts, in bf16.
#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <functional>
#include <set>
#include <string_view>

#include "runtime/device/device.h"
#include "runtime/kernels/attention/cases.h"
#include "runtime/kernels/cuda/binder.h"
#include "runtime/kernels/delta/cases.h"
#include "runtime/kernels/elementwise/cases.h"
#include "runtime/kernels/experts/cases.h"
#include "runtime/kernels/fp8/cases.h"
#include "runtime/kernels/linear/cases.h"
#include "runtime/kernels/loss/cases.h"
#include "runtime/kernels/norm/cases.h"
#include "runtime/kernels/rope/cases.h"
#include "runtime/kernels/routing/cases.h"
#include "runtime/kernels/sums/cases.h"
#include "runtime/kernels/tokens/cases.h"
#include "runtime/kernels/update/cases.h"
#include "schema/operands.h"
#include "support/error.h"
#include "support/units.h"

namespace mplan {
namespace {

using Build = std::function<void(Case&)>;

// An op runs on copies of its operands that together dwarf the L2 cache.
constexpr int64_t kRotatedBytes = 600 * kMiB;
constexpr int64_t kMaxCopies = 256;  // Tiny operands come from the cache in a real step too.
constexpr int kMinLaunches = 8;
constexpr int kSamples = 9;

struct Model {
  std::string_view name;
  int64_t batch, seq_length, hidden, heads, kv_heads, ffn, vocab;

  int64_t tokens() const { return batch * seq_length; }
  int64_t head_size() const { return hidden / heads; }
  int64_t qkv() const { return (heads + 2 * kv_heads) * head_size(); }
};

// The first call only warms up.
double MedianSeconds(Device& gpu, const std::function<void()>& enqueue) {
  std::vector<std::unique_ptr<Fence>> fences;
  for (int sample = 0; sample <= kSamples; ++sample) {
    enqueue();
    fences.emplace_back(gpu.MakeFence())->Record();
  }
  gpu.Synchronize();
  std::vector<double> seconds(kSamples);
  for (int sample = 0; sample < kSamples; ++sample)
    seconds[sample] = fences[sample + 1]->SecondsSince(*fences[sample]);
  std::ranges::sort(seconds);
  return seconds[kSamples / 2];
}

// The time of the case's last op, within a CUDA graph. Earlier ops only prepare its inputs.
double Seconds(const Case& c) {
  const std::unique_ptr<Device> gpu = OpenGpu(0);
  const Rank rank = c.rank();
  const int64_t bytes = std::ssize(c.image);
  const int64_t copies = std::min(CeilDiv(kRotatedBytes, bytes), kMaxCopies);
  std::byte* arena = gpu->Allocate((copies + 1) * bytes);
  std::byte* original = arena + copies * bytes;
  gpu->Copy(original, c.image.data(), bytes);

  std::vector<StreamedKernel> launches;
  for (int64_t copy = 0; copy < copies; ++copy) {
    const Binding binding{.rank = rank, .arena = arena + copy * bytes, .accumulate = c.accumulate};
    std::vector<Kernel> kernels;
    for (const pb::Op& op : c.ops()) kernels.push_back(gpu->Bind(op, binding));
    if (!kernels.back().capturable) throw Error("an op took the fallback: {}", kernels.back().fallback);
    gpu->Copy(binding.arena, original, bytes);
    for (const Kernel& kernel : kernels) kernel.launch(gpu->MainStream());
    launches.push_back({kernels.back()});
  }
  for (int64_t i = 0; std::ssize(launches) < kMinLaunches || std::ssize(launches) % copies != 0; ++i)
    launches.push_back(launches[i]);

  return MedianSeconds(*gpu, gpu->Sequence(launches, /*as_graph=*/true)) /
         static_cast<double>(launches.size());
}

// Each input read once and each output written once.
int64_t OperandBytes(const Case& c) {
  int64_t bytes = 0;
  for (const Operand& operand : Operands(*c.ops().rbegin())) {
    const pb::Use use = operand.field->use;
    const int passes = use == pb::UPDATE || (use == pb::SUM && c.accumulate) ? 2 : 1;
    if (use != pb::SCRATCH) bytes += passes * SpanBytes(c.tensor(operand.tensor));
  }
  return bytes;
}

Case Make(const Build& build, bool accumulate) {
  Case c(pb::BF16);
  c.accumulate = accumulate;
  build(c);
  return c;
}

// Outside a graph, where CUDA's own copy is at its fastest.
double CopyBandwidth() {
  constexpr int64_t kBytes = kGiB;
  const std::unique_ptr<Device> gpu = OpenGpu(0);
  const Case noise = Make([](Case& c) { c.Normal({1, 8 * kMiB}); }, false);
  std::byte* from = gpu->Allocate(kBytes);
  std::byte* to = gpu->Allocate(kBytes);
  for (int64_t offset = 0; offset < kBytes; offset += 16 * kMiB)
    gpu->Copy(from + offset, noise.image.data(), 16 * kMiB);
  return 2 * kBytes / MedianSeconds(*gpu, [&] { gpu->Copy(to, from, kBytes); });
}

// `bytes` is for ops that touch only a part of an operand.
auto BandwidthReporter(double copy_bandwidth) {
  return [copy_bandwidth](std::string_view name, const Build& build, int64_t bytes = 0) {
    const Case c = Make(build, /*accumulate=*/true);
    const double seconds = Seconds(c);
    const double bandwidth = static_cast<double>(bytes > 0 ? bytes : OperandBytes(c)) / seconds;
    fmt::print("  {:<28}{:8.1f} us{:7.0f} GB/s{:5.0f}% of a copy\n", name, seconds * 1e6, bandwidth / 1e9,
               100 * bandwidth / copy_bandwidth);
  };
}

void BenchMemory(const Model& model, double copy_bandwidth) {
  const auto report = BandwidthReporter(copy_bandwidth);
  const Shape hidden{model.tokens(), model.hidden};
  const Shape ffn{model.tokens(), model.ffn};
  const int64_t cells = hidden.rows * hidden.cols;
  const auto rotated = static_cast<int>(model.heads + model.kv_heads);
  const auto head_size = static_cast<int>(model.head_size());
  const auto vocab = static_cast<int>(model.vocab);
  const int64_t parameters = model.hidden * model.ffn;
  constexpr Options kFused{.in_place = true, .addend = true};

  report("copy", [&](Case& c) {
    pb::Copy& copy = *c.AddOp().mutable_copy();
    copy.set_x(c.Normal(hidden));
    copy.set_out(c.Poisoned(hidden));
  });
  report("embed", [&](Case& c) { AddEmbed(c, hidden, vocab); }, 4 * cells);
  report("embed backward", [&](Case& c) { AddEmbedBackward(c, hidden, vocab); }, 10 * cells);
  report("add", [&](Case& c) { AddAdd(c, hidden, kFused); });
  report("norm", [&](Case& c) { AddNorm(c, hidden, {}); });
  report("add and norm", [&](Case& c) { AddNorm(c, hidden, kFused); });
  report("dropout, add and LayerNorm", [&](Case& c) {
    AddNorm(c, hidden, {.addend = true, .bias = true, .dropout = 0.1F, .layer_norm = true});
  });
  report("norm backward", [&](Case& c) { AddNormBackward(c, hidden, kFused); });
  report(
      "rope", [&](Case& c) { AddRope(c, {hidden.rows, model.qkv()}, rotated, head_size, kFused); },
      4 * hidden.rows * rotated * head_size);
  report("swiglu", [&](Case& c) { AddActivation(c, ffn, pb::SWIGLU); });
  report("swiglu backward", [&](Case& c) { AddActivationBackward(c, ffn, pb::SWIGLU, kFused); });
  report("gelu_tanh", [&](Case& c) { AddActivation(c, ffn, pb::GELU_TANH); });
  report("gelu_tanh backward", [&](Case& c) { AddActivationBackward(c, ffn, pb::GELU_TANH, kFused); });
  report("fp8 cast, both layouts", [&](Case& c) { AddQuantize(c, c.Normal(hidden), pb::E5M2); });
  report("fp8 transpose", [&](Case& c) { AddTranspose(c, hidden); });
  report("norm to fp8", [&](Case& c) { FuseCast(c, AddNorm(c, hidden, {})); });
  report("swiglu to fp8", [&](Case& c) { FuseCast(c, AddActivation(c, ffn, pb::SWIGLU)); });
  report("swiglu backward to fp8",
         [&](Case& c) { FuseCast(c, AddActivationBackward(c, ffn, pb::SWIGLU, {})); });
  report("rope backward to fp8", [&](Case& c) {
    pb::Rope& op = AddRope(c, {hidden.rows, model.qkv()}, rotated, head_size, {});
    op.set_inverse(true);
    FuseCast(c, op);
  });
  report("logit stats", [&](Case& c) { AddLogitStats(c, {hidden.rows, vocab}, vocab); });
  report("cross-entropy", [&](Case& c) { AddCrossEntropy(c, {hidden.rows, vocab}, vocab, kFused); });
  report("column sum", [&](Case& c) { AddColumnSum(c, ffn); });
  report("sum of squares", [&](Case& c) { AddSumSquares(c, 3 * parameters); });
  report("adamw", [&](Case& c) { AddAdamW(c, parameters); }, 28 * parameters);
}

double Teraflops(int64_t flops, const Build& build, bool accumulate = false) {
  return static_cast<double>(flops) / Seconds(Make(build, accumulate)) / 1e12;
}

void BenchLinear(std::string_view name, int64_t tokens, int64_t inputs, int64_t outputs) {
  const auto rate = [&](GemmSize size, pb::DType out) {
    return Teraflops(
        2 * tokens * inputs * outputs, [&](Case& c) { AddGemm(c, size, out); },
        /*accumulate=*/out == pb::F32);
  };
  const double forward =
      rate({.rows = tokens, .cols = outputs, .depth = inputs, .transpose_b = true}, pb::BF16);
  const double input = rate({.rows = tokens, .cols = inputs, .depth = outputs}, pb::BF16);
  const double weight =
      rate({.rows = outputs, .cols = inputs, .depth = tokens, .transpose_a = true}, pb::F32);
  fmt::print("  {:<12}TFLOP/s: forward {:.0f}, input gradient {:.0f}, weight gradient {:.0f}\n", name,
             forward, input, weight);
  const auto fp8_rate = [&](GemmSize size, pb::DType format, pb::DType out) {
    return Teraflops(
        2 * tokens * inputs * outputs, [&](Case& c) { AddFp8Gemm(c, size, format, out); },
        /*accumulate=*/out == pb::F32);
  };
  fmt::print("  {:<12}TFLOP/s: forward {:.0f}, input gradient {:.0f}, weight gradient {:.0f}\n", "  in fp8",
             fp8_rate({tokens, outputs, inputs}, pb::E4M3, pb::BF16),
             fp8_rate({tokens, inputs, outputs}, pb::E5M2, pb::BF16),
             fp8_rate({outputs, inputs, tokens}, pb::E5M2, pb::F32));
}

// Counted as a model's FLOPs are: the causal half, and twice that for the backward pass.
void BenchAttention(const Model& model) {
  const AttentionCase size{model.batch,       model.heads,      model.kv_heads,
                           model.head_size(), model.seq_length, model.seq_length};
  const int64_t flops = 2 * model.tokens() * model.seq_length * model.hidden;
  const double forward = Teraflops(flops, [&](Case& c) { AddAttention(c, size); });
  const double backward = Teraflops(2 * flops, [&](Case& c) { AddBothAttentions(c, size); });
  fmt::print("  {:<12}TFLOP/s: forward {:.0f}, backward {:.0f}; {:.0f} us for both\n", "attention", forward,
             backward, static_cast<double>(flops) * (1 / forward + 2 / backward) / 1e6);

  AttentionCase sliding = size;
  sliding.window = model.seq_length / 4;
  const double seconds = Seconds(Make([&](Case& c) { AddAttention(c, sliding); }, false)) +
                         Seconds(Make([&](Case& c) { AddBothAttentions(c, sliding); }, false));
  fmt::print("  {:<12}{:.0f} us for both in a window of {}\n", "", seconds * 1e6, sliding.window);
}

// Counting only the GEMMs' FLOPs.
void BenchSwiglu(const Model& model) {
  const GemmSize size{model.tokens(), model.ffn, model.hidden};
  const int64_t flops = 2 * size.rows * size.cols * size.depth;
  fmt::print("  {:<12}TFLOP/s: gate and up {:.0f}, down's input gradient {:.0f}\n", "with swiglu",
             Teraflops(2 * flops, [&](Case& c) { AddSwigluGemm(c, size); }),
             Teraflops(flops, [&](Case& c) { AddSwigluGemmBackward(c, size, {}); }));
  fmt::print("  {:<12}TFLOP/s: gate and up {:.0f}\n", "  in fp8",
             Teraflops(2 * flops, [&](Case& c) { AddFp8SwigluGemm(c, size); }));
}

void BenchArithmetic(const Model& model) {
  BenchLinear("qkv", model.tokens(), model.hidden, model.qkv());
  BenchLinear("projection", model.tokens(), model.hidden, model.hidden);
  BenchLinear("gate and up", model.tokens(), model.hidden, 2 * model.ffn);
  BenchLinear("down", model.tokens(), model.ffn, model.hidden);
  BenchSwiglu(model);
  BenchLinear("logits", model.tokens(), model.hidden, model.vocab);
  BenchAttention(model);
}

void BenchGroupedLinear(std::string_view name, const GroupedSize& size, int64_t rows) {
  const auto report = [&](std::string_view pass, const Build& build, bool accumulate) {
    const Case c = Make(build, accumulate);
    const double seconds = Seconds(c);
    fmt::print("  {:<28}{:8.1f} us{:7.0f} GB/s{:5.0f} TFLOP/s\n", fmt::format("{}{}", name, pass),
               seconds * 1e6, static_cast<double>(OperandBytes(c)) / seconds / 1e9,
               static_cast<double>(2 * rows * size.inputs * size.outputs) / seconds / 1e12);
  };
  report("", [&](Case& c) { AddGroupedGemm(c, size); }, false);
  report(" input gradient", [&](Case& c) { AddGroupedGemmBackward(c, size); }, false);
  report(" weight gradient", [&](Case& c) { AddGroupedWeightGradient(c, size); }, true);
}

// A linear layer with one output, whose sigmoid scales each row.
void BenchSharedExpertsGate(Shape x, double copy_bandwidth) {
  const auto report = BandwidthReporter(copy_bandwidth);
  const auto plain = [](Case& c, GemmSize size, Options options) {
    c.accumulate = false;
    AddGemm(c, size, c.dtype, options);
  };
  report("one column",
         [&](Case& c) { plain(c, {.rows = x.rows, .cols = 1, .depth = x.cols, .transpose_b = true}, {}); });
  report("one column, input gradient",
         [&](Case& c) { plain(c, {x.rows, x.cols, 1}, {.in_place = true, .addend = true}); });
  report("one column, weight gradient", [&](Case& c) { AddGemm(c, {1, x.cols, x.rows, true}, pb::F32); });
  for (const int64_t cols : {int64_t{1}, x.cols}) {
    const std::string name = cols == 1 ? "scale rows" : "multiply";
    report(name, [&](Case& c) { AddMultiply(c, x, cols).set_sigmoid(true); });
    report(name + " backward", [&](Case& c) { AddMultiplyBackward(c, x, cols).set_sigmoid(true); });
  }
}

// The shapes of moe-16e, whose busiest expert here gets three times the rows of the idlest.
void BenchExperts(int64_t batch, double copy_bandwidth) {
  constexpr int64_t kHidden = 1024;
  constexpr int64_t kFfn = 2048;
  const RouterSize router{.sequences = batch, .seq_length = 1024, .experts = 16, .top_k = 2};
  const PairsSize pairs{{router.tokens(), kHidden}, router.top_k};
  const Shape ffn{router.pairs(), kFfn};
  constexpr Options kFused{.in_place = true, .addend = true};
  const auto report = BandwidthReporter(copy_bandwidth);

  fmt::print("moe-16e, {} tokens\n", router.tokens());
  report("top-k", [&](Case& c) { AddTopK(c, router); });
  report("sort by expert", [&](Case& c) { AddSortByExpert(c, router); });
  report("gate", [&](Case& c) { AddGate(c, router); });
  report("gate backward", [&](Case& c) { AddGateBackward(c, router); });
  report("permute", [&](Case& c) { AddPermute(c, pairs); });
  report("unpermute", [&](Case& c) { AddUnpermute(c, pairs, kFused); });
  report("unpermute backward", [&](Case& c) { AddUnpermuteBackward(c, pairs); });
  report("gelu_tanh", [&](Case& c) { LimitRows(c, AddActivation(c, ffn, pb::GELU_TANH), ffn.rows); });
  report("gelu_tanh backward",
         [&](Case& c) { LimitRows(c, AddActivationBackward(c, ffn, pb::GELU_TANH, kFused), ffn.rows); });
  BenchSharedExpertsGate(pairs.tokens, copy_bandwidth);
  const std::vector<int64_t> groups = RandomGroups(router.experts, router.pairs(), /*skew=*/2);
  BenchGroupedLinear("up", {groups, kHidden, kFfn}, router.pairs());
  BenchGroupedLinear("down", {groups, kFfn, kHidden}, router.pairs());
}

// Of the forward and the backward op, in microseconds.
std::pair<double, double> BothPasses(const Build& build) {
  Case c = Make(build, /*accumulate=*/true);
  const double backward = Seconds(c);
  c.program().mutable_blocks(0)->mutable_ops()->RemoveLast();
  return {Seconds(c) * 1e6, backward * 1e6};
}

// Flash attention gets documents that never end, so both kernels do the same work.
void BenchAttentionKernels() {
  const auto windowed = [](AttentionCase size, int64_t window) {
    size.window = window;
    return size;
  };
  for (AttentionCase size : {AttentionCase{1, 32, 32, 128, 4096, 4096},
                             {1, 32, 8, 128, 8192, 8192},
                             {1, 8, 1, 128, 8192, 8192},
                             {1, 8, 2, 128, 32768, 32768},
                             {2, 32, 4, 64, 2048, 2048},
                             {1, 32, 32, 192, 4096, 4096, 128},
                             {1, 16, 2, 256, 8192, 8192},
                             windowed({1, 64, 8, 64, 4096, 4096}, 128)}) {
    const auto build = [&size](Case& c) {
      c.plan.mutable_target()->set_architecture(gpu::CurrentArchitecture());
      AddBothAttentions(c, size);
    };
    const auto [forward, backward] = BothPasses(build);
    size.document_length = uint64_t{1} << 40;
    const auto [our_forward, our_backward] = BothPasses(build);
    fmt::print(
        "{} x {} tokens, {}/{} heads of {}/{}, window {}: plain {:.0f} + {:.0f} us, flash {:.0f} + {:.0f} "
        "us\n",
        size.batch, size.queries, size.heads, size.kv_heads, size.qk_size, size.v_size, size.window, forward,
        backward, our_forward, our_backward);
  }
}

// A linear layer of Qwen3.5 35B-A3B at 8,192 tokens. delta_net.py reads these lines.
void BenchDeltaNet() {
  const auto [forward, backward] = BothPasses([](Case& c) { AddBothDeltaNets(c, {1, 8192, 16, 32, 128}); });
  fmt::print("Gated DeltaNet forward {:.1f} us\nGated DeltaNet backward {:.1f} us\n", forward, backward);
}

// Runs one part, or all.
void Bench(std::string_view only) {
  const auto wanted = [only](std::string_view part) { return only.empty() || only == part; };
  const double copy_bandwidth = CopyBandwidth();
  fmt::print("{}: a copy reads and writes {:.0f} GB/s\n", OpenGpu(0)->Name(), copy_bandwidth / 1e9);
  for (const Model& model : {Model{"llama2-7b", 1, 4096, 4096, 32, 32, 11008, 32000},
                             Model{"llama-1b", 2, 2048, 2048, 32, 4, 5632, 32000}}) {
    if (wanted("memory") || wanted("arithmetic")) fmt::print("{}, {} tokens\n", model.name, model.tokens());
    if (wanted("memory")) BenchMemory(model, copy_bandwidth);
    if (wanted("arithmetic")) BenchArithmetic(model);
  }
  if (wanted("experts")) {
    for (const int64_t batch : {2, 32}) BenchExperts(batch, copy_bandwidth);
  }
  if (wanted("attention")) BenchAttentionKernels();
  if (wanted("delta")) BenchDeltaNet();
}

}  // namespace
}  // namespace mplan

int main(int argc, char** argv) try {
  const std::string_view only = argc > 1 ? argv[1] : "";
  const std::set<std::string_view> parts = {"", "memory", "arithmetic", "experts", "attention", "delta"};
  if (argc > 2 || !parts.contains(only)) {
    std::fputs("usage: kernel_bench [memory|arithmetic|experts|attention|delta]\n", stderr);
    return mplan::kExitUsage;
  }
  mplan::Bench(only);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "kernel_bench: %s\n", error.what());
  return mplan::kExitFailed;
}
