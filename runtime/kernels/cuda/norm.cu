// The residual stream: Add, and the norms that it is fused into.
#include "runtime/kernels/cuda/fp8.cuh"
#include "runtime/kernels/cuda/held_row.cuh"
#include "runtime/kernels/random.h"

namespace mplan::gpu {
namespace {

static_assert(kDropoutGroup == kChunk);

// Chunks a thread. It sets the order of the sums, so all kernels share it: fusion must change no bit.
constexpr int kHeld = 2;
static_assert(kMaxThreads * kHeld * kChunk >= kMaxNormCols);

// Out of line, so that Philox is compiled once for all the kernels whose speed matters less.
__device__ __noinline__ uint32_t KeepsByCall(uint64_t key, float probability, int64_t token_id, int64_t col) {
  return DropoutKeeps(key, probability, token_id, col / kChunk);
}

// Asked for before the row's values, so that the mask can be drawn while those are on their way.
__device__ int64_t TokenId(const AddArgs& args, int64_t row) {
  return args.dropout > 0 ? args.token_ids[row] : 0;
}

template <typename T, bool kWide>
__device__ uint32_t Keeps(const AddArgs& args, int64_t token_id, int64_t col) {
  if (args.dropout <= 0) return 0;
  return kWide && sizeof(T) == 2 ? DropoutKeeps(args.key, args.dropout, token_id, col / kChunk)
                                 : KeepsByCall(args.key, args.dropout, token_id, col);
}

template <typename T, bool kWide>
__device__ Floats AddChunk(const AddArgs& args, int64_t col, uint32_t keeps, const Chunk<T>& x,
                           const Chunk<T>& residual) {
  Floats values = Unpack(x);
  if (args.bias) values = values + Unpack(Load<T, kWide>(args.bias, 0, col));
  if (args.dropout > 0) {
    const float scale = 1 / (1 - args.dropout);
    // A product that the compiler may not fuse, so that Add and Norm round alike.
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = __fmul_rn(values[i], (keeps >> i & 1) != 0 ? scale : 0.0F);
  }
  return values + Unpack(residual);
}

template <typename T, bool kWide>
__global__ void AddKernel(AddArgs args) {
  AwaitEarlierKernels();
  const auto [row, col] = PlaceInChunkGrid(args.x.cols);
  if (row >= args.x.rows) return;
  const int64_t token_id = TokenId(args, row);
  const Chunk<T> x = Load<T, kWide>(args.x, row, col);
  const Chunk<T> residual = Load<T, kWide>(args.residual, row, col);
  const uint32_t keeps = Keeps<T, kWide>(args, token_id, col);
  Store<T, kWide>(args.out, row, col, AddChunk<T, kWide>(args, col, keeps, x, residual));
}

template <typename T, bool kWide>
__device__ void LoadRow(const Matrix& matrix, int64_t row, Chunk<T> (&chunks)[kHeld]) {
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    const int col = HeldColumn(item), cols = matrix.cols;
    if (col < cols) chunks[item] = Load<kWide>(matrix.At<T>(row, col), cols - col);
  }
}

// Gives the row's sum as it is stored.
template <typename T, bool kWide>
__device__ void AddRow(const AddArgs& add, int64_t row, Chunk<T> (&x)[kHeld]) {
  const int64_t token_id = TokenId(add, row);
  Chunk<T> residual[kHeld];
  LoadRow<T, kWide>(add.x, row, x);
  LoadRow<T, kWide>(add.residual, row, residual);
  uint32_t keeps[kHeld];
#pragma unroll
  for (int item = 0; item < kHeld; ++item) keeps[item] = Keeps<T, kWide>(add, token_id, HeldColumn(item));
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    if (HeldColumn(item) >= add.x.cols) continue;
    const Floats sum = AddChunk<T, kWide>(add, HeldColumn(item), keeps[item], x[item], residual[item]);
    Store<T, kWide>(add.out, row, HeldColumn(item), sum);
    x[item] = Pack<T>(sum);
  }
}

// The mean of what add(sum, x) gathers over the block's row.
template <bool kWide, typename T>
__device__ float RowMean(const Chunk<T> (&x)[kHeld], int cols, const auto& add) {
  float sum = 0;
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    if (HeldColumn(item) >= cols) continue;
    const Floats values = Unpack(x[item]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) sum = kWide || HeldColumn(item) + i < cols ? add(sum, values[i]) : sum;
  }
  return __fdiv_rn(BlockSum(sum), static_cast<float>(cols));
}

// Llama's norm needs so few registers that twice as many rows fit on a multiprocessor.
bool IsPlain(const NormArgs& args) { return !args.add.out && !args.centred && !args.shift; }

// One block a row. It calls store(row, col, values) for each chunk of the result.
template <typename T, bool kWide, bool kPlain>
__device__ void NormRow(const NormArgs& args, const auto& store) {
  const int64_t row = blockIdx.x;
  const int cols = args.add.x.cols;
  Chunk<T> x[kHeld], gains[kHeld];
  if (!kPlain && args.add.out) {
    AddRow<T, kWide>(args.add, row, x);
  } else {
    LoadRow<T, kWide>(args.add.x, row, x);
  }
  LoadRow<T, kWide>(args.gain, 0, gains);
  const float mean = !kPlain && args.centred
                         ? RowMean<kWide>(x, cols, [](float sum, float value) { return sum + value; })
                         : 0.0F;
  const float variance = RowMean<kWide>(
      x, cols, [mean](float sum, float value) { return fmaf(value - mean, value - mean, sum); });
  const float scale = rsqrtf(variance + args.epsilon);
#pragma unroll
  for (int item = 0; item < kHeld; ++item) {
    const int col = HeldColumn(item);
    if (col >= cols) continue;
    const Floats gain = Unpack(gains[item]);
    const Floats shift = kPlain ? Floats{} : Unpack(Load<T, kWide>(args.shift, 0, col));
    Floats values = Unpack(x[item]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = fmaf((values[i] - mean) * scale, gain[i], shift[i]);
    store(row, col, values);
  }
  if (threadIdx.x == 0) {
    args.stats[2 * row] = mean;
    args.stats[2 * row + 1] = scale;
  }
}

template <typename T, bool kWide, bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) NormKernel(NormArgs args) {
  AwaitEarlierKernels();
  NormRow<T, kWide, kPlain>(
      args, [&](int64_t row, int col, const Floats& values) { Store<T, kWide>(args.out, row, col, values); });
}

template <bool kPlain>
__global__ void __launch_bounds__(kMaxThreads, kPlain ? 2 : 1) NormCastKernel(NormCastArgs args) {
  AwaitEarlierKernels();
  const Fp8Output& result = args.result;
  Caster<false> cast(result);
  NormRow<Bf16, true, kPlain>(args.norm, [&](int64_t row, int col, const Floats& values) {
    StoreBytes(result.out + row * result.cols + col, cast(values));
  });
  cast.Report(result.maximum);
}

}  // namespace

void Launch(const AddArgs& args, cudaStream_t stream) {
  WithLayout(args.x.type, AllWide({args.x, args.bias, args.residual, args.out}),
             [&]<typename T, bool kWide>() {
               Run(AddKernel<T, kWide>, ChunkGrid(args.x.rows, args.x.cols), stream, args);
             });
}

void Launch(const NormArgs& args, cudaStream_t stream) {
  const AddArgs& add = args.add;
  const bool wide = AllWide({add.x, add.bias, add.residual, add.out, args.gain, args.shift, args.out});
  WithLayout(args.out.type, wide, [&]<typename T, bool kWide>() {
    constexpr bool kHasPlain = kWide && sizeof(T) == 2;
    Run(IsPlain(args) ? NormKernel<T, kWide, kHasPlain> : NormKernel<T, kWide, false>,
        {dim3(args.out.rows), dim3(ThreadsForRow(args.out.cols, kHeld))}, stream, args);
  });
}

void Launch(const NormCastArgs& args, cudaStream_t stream) {
  Run(IsPlain(args.norm) ? NormCastKernel<true> : NormCastKernel<false>,
      {dim3(args.result.rows), dim3(ThreadsForRow(args.result.cols, kHeld))}, stream, args);
}

}  // namespace mplan::gpu
