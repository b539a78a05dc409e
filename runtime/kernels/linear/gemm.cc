#include "runtime/kernels/linear/gemm.h"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/kernels/cuda/bind_context.h"
#include "runtime/kernels/fp8/kernels.h"
#include "runtime/kernels/linear/blas.h"
#include "runtime/kernels/update/kernels.h"

namespace mplan::gpu {
namespace {

constexpr int kCandidates = 8;
constexpr size_t kRounds = 10;
constexpr float kTurnMilliseconds = 1;
constexpr float kMaxRunsInTurn = 4;
// Timings are no more exact than this, so a smaller gain does not overrule the heuristic.
constexpr float kWorthwhileGain = 0.01F;

// No algorithm asks for more than 16 bytes, and one shape then has one algorithm wherever it lies.
uint32_t Alignment(const View& view) {
  return 1U << std::countr_zero(reinterpret_cast<uintptr_t>(view.data) | 16U);
}

// cuBLASLt is column-major, so it sees each matrix transposed and computes out' = b' * a'.
class Matmul {
 public:
  Matmul(cublasLtHandle_t handle, const pb::Gemm& op, const Binding& binding, CustomGemm custom, Kernel rest)
      : handle_(handle),
        custom_(std::move(custom)),
        rest_(std::move(rest)),
        views_{binding[op.b()], binding[op.a()], binding[op.addend() != kNoTensor ? op.addend() : op.out()],
               binding[op.out()]},
        bias_(binding[op.bias()]),
        workspace_(ToWorkspace(binding[op.workspace()])),
        beta_(binding.accumulate || op.addend() != kNoTensor ? 1 : 0) {
    CheckBlas(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a GEMM");
    Set(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b() ? CUBLAS_OP_T : CUBLAS_OP_N);
    Set(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a() ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (op.a_scale() != kNoTensor) {
      Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, binding[op.b_scale()].data);
      Set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, binding[op.a_scale()].data);
      Set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(op.fast_accumulation()));
    }
    if (op.scaling() == pb::COLUMN_BLOCKS) ScaleInBlocks();
    if (bias_) {
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias_.data);
      Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, BlasType(bias_.dtype));
    }
    for (size_t i = 0; i < views_.size(); ++i) {
      const View& view = views_[i];
      CheckBlas(
          cublasLtMatrixLayoutInit(&layouts_[i], BlasType(view.dtype), view.cols, view.rows, view.stride),
          "describe a matrix");
    }
  }

  // Appends everything but the transpositions that the choice of an algorithm depends on.
  void Describe(std::vector<int64_t>& key) const {
    key.insert(key.end(), {std::ssize(workspace_), beta_ != 0 ? 1 : 0, InPlace() ? 1 : 0,
                           custom_.launch ? kCustomGemmsRevision : 0, rest_.launch ? 1 : 0});
    for (const View& view : Operands())
      key.insert(key.end(), {view.dtype, view.rows, view.cols, view.stride, Alignment(view)});
  }

  // The likeliest first.
  std::vector<Algorithm> Candidates() {
    std::vector<Algorithm> candidates = LibraryCandidates();
    if (custom_.launch)
      candidates.insert(custom_.fills_gpu ? candidates.begin() : candidates.end(), std::nullopt);
    return candidates;
  }

  // Best first, by cuBLASLt's heuristic.
  std::vector<Algorithm> LibraryCandidates() {
    if (!library_serves_) return {};
    cublasLtMatmulPreferenceOpaque_t wishes{};
    CheckBlas(cublasLtMatmulPreferenceInit(&wishes), "start a search");
    const auto wish = [&wishes](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      CheckBlas(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof value),
                "narrow a search");
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_.size()});
    // A split sum must stay in fp32 and be added in a fixed order, so every candidate repeats.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    // The search overlooks the bias's address, and offers kernels that fault on a misaligned one.
    const auto alignment = [this](int matrix) {
      return std::min(Alignment(views_[matrix]), Alignment(bias_));
    };
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment(kA));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment(kB));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment(kC));
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment(kD));

    std::array<cublasLtMatmulHeuristicResult_t, kCandidates> results{};
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &layouts_[kA], &layouts_[kB], &layouts_[kC],
                                       &layouts_[kD], &wishes, kCandidates, results.data(), &count);
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE) return {};
    CheckBlas(status, "list its algorithms");
    std::vector<Algorithm> candidates;
    for (const auto& result : std::span(results).first(count)) {
      if (result.state == CUBLAS_STATUS_SUCCESS) candidates.emplace_back(result.algo);
    }
    return candidates;
  }

  // Zeros and NaNs draw less power than real data, and would be timed at another clock rate.
  void FillWithNoise(cudaStream_t stream) const {
    uint64_t key = 0;
    for (const View& view : Operands()) {
      const int64_t runs = view.stride == view.cols ? std::min<int64_t>(view.rows, 1) : view.rows;
      for (int64_t run = 0; run < runs; ++run) {
        const int64_t count = view.elements() / runs;
        std::byte* const start = view.data + run * view.stride * ElementBytes(view.dtype);
        if (IsFp8(view.dtype)) {
          Launch(Fp8NoiseArgs{.out = start, .count = count, .key = ++key}, stream);
          continue;
        }
        Launch(InitializeArgs{.out = start,
                              .type = ToType(view.dtype),
                              .count = count,
                              .box_cols = count,
                              .key = ++key,
                              .deviation = 0.1F},
               stream);
      }
    }
  }

  cublasStatus_t TryRun(const Algorithm& algorithm, cudaStream_t stream) {
    if (!algorithm) {
      custom_.launch(stream);
      return CUBLAS_STATUS_SUCCESS;
    }
    const float alpha = 1;
    const cublasStatus_t status =
        cublasLtMatmul(handle_, &operation_, &alpha, views_[kA].data, &layouts_[kA], views_[kB].data,
                       &layouts_[kB], &beta_, views_[kC].data, &layouts_[kC], views_[kD].data, &layouts_[kD],
                       &*algorithm, workspace_.data(), workspace_.size(), stream);
    if (status == CUBLAS_STATUS_SUCCESS && rest_.launch) rest_.launch(stream);
    return status;
  }

  void Run(const Algorithm& algorithm, cudaStream_t stream) {
    CheckBlas(TryRun(algorithm, stream), "multiply matrices");
  }

 private:
  // cuBLASLt's names, in D = A * B + beta * C.
  static constexpr int kA = 0, kB = 1, kC = 2, kD = 3;

  template <typename Value>
  void Set(cublasLtMatmulDescAttributes_t attribute, Value value) {
    CheckBlas(cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value),
                                             sizeof(Value)),
              "describe a GEMM");
  }

  void ScaleInBlocks() {
#if CUDART_VERSION >= 12090
    Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F});
    Set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, int32_t{CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F});
#else
    library_serves_ = false;
#endif
  }

  bool InPlace() const { return views_[kC].data == views_[kD].data; }
  std::array<View, 5> Operands() const { return {views_[kA], views_[kB], views_[kC], views_[kD], bias_}; }

  cublasLtHandle_t handle_;
  CustomGemm custom_;
  Kernel rest_;
  std::array<View, 4> views_;
  View bias_;
  std::span<std::byte> workspace_;
  float beta_;
  bool library_serves_ = true;
  cublasLtMatmulDescOpaque_t operation_{};
  std::array<cublasLtMatrixLayoutOpaque_t, 4> layouts_{};
};

// The milliseconds of each turn. The turns are queued together, so the GPU never rests between them.
std::vector<float> TimeTurns(Matmul& matmul, const std::vector<Algorithm>& turns, int runs,
                             cudaStream_t stream) {
  std::vector<Event> marks;
  const auto mark = [&] {
    Check(cudaEventRecord(marks.emplace_back(MakeEvent(cudaEventDefault)).get(), stream), "time a GEMM");
  };
  matmul.Run(turns.front(), stream);
  mark();
  for (const Algorithm& algorithm : turns) {
    for (int run = 0; run < runs; ++run) matmul.Run(algorithm, stream);
    mark();
  }
  Check(cudaStreamSynchronize(stream), "time a GEMM");
  std::vector<float> times(turns.size());
  for (size_t i = 0; i < times.size(); ++i) {
    Check(cudaEventElapsedTime(&times[i], marks[i].get(), marks[i + 1].get()), "time a GEMM");
  }
  return times;
}

// The candidates take short turns, back and forth, because the clock rate swings under this load.
Algorithm Fastest(Matmul& matmul, const std::vector<Algorithm>& candidates, cudaStream_t stream) {
  const float once = TimeTurns(matmul, {candidates.front()}, 1, stream).front();
  const auto runs = static_cast<int>(std::clamp(kTurnMilliseconds / once, 1.0F, kMaxRunsInTurn));
  const size_t count = candidates.size();
  const auto whose = [count](size_t turn) {
    return turn / count % 2 == 0 ? turn % count : count - 1 - turn % count;
  };
  std::vector<Algorithm> turns(kRounds * count);
  for (size_t turn = 0; turn < turns.size(); ++turn) turns[turn] = candidates[whose(turn)];
  const std::vector<float> times = TimeTurns(matmul, turns, runs, stream);
  std::vector<float> totals(count);
  for (size_t turn = 0; turn < turns.size(); ++turn) totals[whose(turn)] += times[turn];
  totals.front() *= 1 - kWorthwhileGain;
  return candidates[std::ranges::min_element(totals) - totals.begin()];
}

std::string_view BytesOf(const Algorithm& algorithm) {
  if (!algorithm) return "own";
  return {reinterpret_cast<const char*>(&*algorithm), sizeof *algorithm};
}

// Running a candidate also loads its code, which a step must not have to do. An earlier run's
// `winner` counts only if it is among today's candidates.
Algorithm Choose(Matmul& matmul, bool deterministic, std::string_view winner, cudaStream_t stream) {
  std::vector<Algorithm> candidates = matmul.Candidates();
  const auto known = std::ranges::find(candidates, winner, BytesOf);
  const bool takes_first = deterministic || known != candidates.end();
  if (known != candidates.end()) std::iter_swap(candidates.begin(), known);
  if (!takes_first) matmul.FillWithNoise(stream);
  std::vector<Algorithm> working;
  for (const Algorithm& candidate : candidates) {
    if (matmul.TryRun(candidate, stream) != CUBLAS_STATUS_SUCCESS) continue;
    working.push_back(candidate);
    if (takes_first) break;
  }
  Check(cudaStreamSynchronize(stream), "try a GEMM");
  if (working.empty()) throw NoKernel("cuBLASLt has no algorithm for a GEMM of these types and sizes");
  return working.size() == 1 ? working.front() : Fastest(matmul, working, stream);
}

std::string DescribeSetting() {
  const cudaDeviceProp gpu = CurrentGpu();
  return fmt::format("cuBLASLt {} on {} with {} SMs", cublasLtGetVersion(), gpu.name,
                     gpu.multiProcessorCount);
}

void RequireFp8() {
  if (HasFp8()) return;
  const cudaDeviceProp gpu = CurrentGpu();
  throw Error("the {} has no FP8 arithmetic; compile the plan with `train.precision = \"bf16\"`", gpu.name);
}

}  // namespace

bool HasFp8() {
  const cudaDeviceProp gpu = CurrentGpu();
  return 10 * gpu.major + gpu.minor >= 89;
}

Gemms::Gemms(cudaStream_t trial_stream) : trial_stream_(trial_stream), cache_(DescribeSetting()) {
  cublasLtHandle_t handle = nullptr;
  CheckBlas(cublasLtCreate(&handle), "start");
  handle_.reset(handle);
}

Kernel Gemms::Bind(const pb::Gemm& op, const Binding& binding, const CustomGemm& custom, const Kernel& rest) {
  const bool deterministic = binding.rank.plan().training().deterministic();
  const auto matmul = std::make_shared<Matmul>(handle_.get(), op, binding, custom, rest);
  std::vector<int64_t> key = {op.transpose_a() ? 1 : 0, op.transpose_b() ? 1 : 0, deterministic ? 1 : 0,
                              op.fast_accumulation() ? 1 : 0, op.scaling()};
  matmul->Describe(key);
  auto found = chosen_.find(key);
  if (found == chosen_.end()) {
    if (op.a_scale() != kNoTensor) RequireFp8();
    const std::string known = deterministic ? "" : cache_.Find(key);
    found = chosen_.emplace(key, Choose(*matmul, deterministic, known, trial_stream_)).first;
    if (!deterministic && BytesOf(found->second) != known) cache_.Keep(key, BytesOf(found->second));
  }
  return {.launch = [matmul, algorithm = found->second](Stream stream) {
    matmul->Run(algorithm, ToCuda(stream));
  }};
}

}  // namespace mplan::gpu
