// The grouped GEMMs for any GPU from Ampere on: out[m, n] = a[m, k] * b[n, k] in tiles.
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/experts/grouped.h"

namespace mplan::gpu {
namespace {

constexpr int kTile = 128;
constexpr int kDepth = 32;
constexpr int kStages = 4;
constexpr int kFragment = 16;
constexpr int kWarpTile = kTile / 2;
constexpr int kFragments = kWarpTile / kFragment;
constexpr int kThreads = 4 * kWarp;
constexpr int kBlocksEach = 2;  // On one multiprocessor.
constexpr int kBand = 8;        // Rows of tiles that are worked on together, to share the cache.
// Rows in shared memory are padded by a chunk, so that ldmatrix meets no bank conflict.
constexpr int kSliceElements = kTile * (kDepth + kChunk);
constexpr size_t kSharedBytes = kStages * 2 * kSliceElements * sizeof(uint16_t);

// These kernels run one at a time, on the main stream.
[[maybe_unused]] __device__ unsigned next_tile = 0;

#if __CUDA_ARCH__ >= 800

// One group's part of an operand, as it lies in memory: [m or n, k], or else transposed.
template <bool kTransposed>
struct Operand {
  static constexpr int kCols = kTransposed ? kTile : kDepth;
  static constexpr int kPitch = kCols + kChunk;

  const uint16_t* data;
  int rows;
  int cols;
  const int32_t* tokens;  // With it, row r is row tokens[r] of `data`.

  __device__ static Operand Of(const Matrix& matrix, int first, int rows, const int32_t* tokens) {
    return {matrix.At<uint16_t>(tokens != nullptr ? 0 : first, 0), rows, static_cast<int>(matrix.cols),
            tokens != nullptr ? tokens + first : nullptr};
  }

  // What lies beyond the part arrives as zeros.
  __device__ void Fetch(int corner, int depth, uint16_t* slice) const {
    constexpr int kAcross = kCols / kChunk;
#pragma unroll
    for (int i = 0; i < kTile * kDepth / kChunk / kThreads; ++i) {
      const int slice_row = threadIdx.x / kAcross + i * (kThreads / kAcross);
      const int slice_col = threadIdx.x % kAcross * kChunk;
      const int row = (kTransposed ? depth : corner) + slice_row;
      const int col = (kTransposed ? corner : depth) + slice_col;
      const bool inside = row < rows && col < cols;
      const int64_t source = inside && tokens != nullptr ? tokens[row] : row;
      const uint32_t to = __cvta_generic_to_shared(slice + slice_row * kPitch + slice_col);
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(inside ? data + source * cols + col : data), "r"(inside ? 16 : 0)
                   : "memory");
    }
  }

  // The four 8 x 8 quarters of a fragment: first those at the lower depth.
  __device__ static void Read(const uint16_t* slice, int corner, int depth, uint32_t (&to)[4]) {
    if constexpr (kTransposed) {
      const uint32_t from = __cvta_generic_to_shared(slice + (depth + Lane() / 16 * 8 + Lane() % 8) * kPitch +
                                                     corner + Lane() / 8 % 2 * 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(from));
    } else {
      const uint32_t from =
          __cvta_generic_to_shared(slice + (corner + Lane() % 16) * kPitch + depth + Lane() / 16 * 8);
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(from));
    }
  }
};

template <typename T>
__device__ void MultiplyAdd(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float2& upper, float2& lower) {
  if constexpr (std::is_same_v<T, __half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(upper.x), "+f"(upper.y), "+f"(lower.x), "+f"(lower.y)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

__device__ int WarpTop() { return threadIdx.x / kWarp / 2 * kWarpTile; }
__device__ int WarpLeft() { return threadIdx.x / kWarp % 2 * kWarpTile; }

// What a warp multiplies at one depth.
template <typename A, typename B>
struct Fragments {
  uint32_t a[kFragments][4];
  uint32_t b[kFragments][4];

  __device__ void Read(const uint16_t* stage, int depth) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      A::Read(stage, WarpTop() + i * kFragment, depth, a[i]);
      B::Read(stage + kSliceElements, WarpLeft() + i * kFragment, depth, b[i]);
    }
  }
};

// A warp's quarter of a tile. A lane holds two neighbouring columns of each 8 x 8 square.
struct Sums {
  float2 squares[kWarpTile / 8][kWarpTile / 8] = {};

  template <typename T>
  __device__ void Add(const auto& fragments) {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * kFragments; ++j) {
        MultiplyAdd<T>(fragments.a[i], fragments.b[j / 2][j % 2], fragments.b[j / 2][j % 2 + 2],
                       squares[2 * i][j], squares[2 * i + 1][j]);
      }
    }
  }

  // Calls use(row, col, two sums).
  __device__ void ForEach(int top, int left, const auto& use) {
#pragma unroll
    for (int i = 0; i < kWarpTile / 8; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpTile / 8; ++j)
        use(top + WarpTop() + i * 8 + Lane() / 4, left + WarpLeft() + j * 8 + Lane() % 4 * 2, squares[i][j]);
    }
  }
};

template <typename T, GroupedPass kPass>
class Group {
 public:
  __device__ Group(const GroupedGemmArgs& args, int group) : args_(args) {
    const int first = args.groups.offsets[group];
    const int rows = args.groups.offsets[group + 1] - first;
    const int32_t* const tokens = args.groups.tokens;
    const int inputs = args.inputs.cols;
    const int outputs = args.outputs.cols;
    first_output_ = int64_t{group} * outputs;
    if constexpr (kPass == GroupedPass::kWeightGradient) {
      a_ = A::Of(args.outputs, first, rows, args.gathers_inputs ? nullptr : tokens);
      b_ = B::Of(args.inputs, first, rows, args.gathers_inputs ? tokens : nullptr);
      out_ = args.matrices.At<Out>(first_output_, 0);
      m_ = rows == 0 && args.accumulate ? 0 : outputs, n_ = inputs, k_ = rows;
    } else {
      const Matrix& from = kPass == GroupedPass::kForward ? args.inputs : args.outputs;
      const Matrix& to = kPass == GroupedPass::kForward ? args.outputs : args.inputs;
      m_ = rows, n_ = to.cols, k_ = from.cols;
      a_ = A::Of(from, first, rows, tokens);
      b_ = {args.matrices.At<uint16_t>(first_output_, 0), outputs, inputs, nullptr};
      out_ = to.At<Out>(first, 0);
    }
  }

  __device__ int Tiles() const { return TilesIn(m_) * TilesIn(n_); }

  __device__ void Compute(int tile, uint16_t* shared) const {
    const int band = tile / (kBand * TilesIn(n_));
    const int in_band = tile % (kBand * TilesIn(n_));
    const int height = min(kBand, TilesIn(m_) - band * kBand);
    const int top = (band * kBand + in_band % height) * kTile;
    const int left = in_band / height * kTile;
    Sums sums;
    Multiply(top, left, shared, sums);
    Write(top, left, sums);
  }

 private:
  using A = Operand<kPass == GroupedPass::kWeightGradient>;
  using B = Operand<kPass != GroupedPass::kForward>;
  using Out = std::conditional_t<kPass == GroupedPass::kWeightGradient, float, T>;

  struct alignas(2 * sizeof(Out)) Two {
    Out x, y;
  };

  __device__ static int TilesIn(int length) { return (length + kTile - 1) / kTile; }

  __device__ void Multiply(int top, int left, uint16_t* shared, Sums& sums) const {
    const int steps = (k_ + kDepth - 1) / kDepth;
    const auto stage = [shared](int step) { return shared + step % kStages * 2 * kSliceElements; };
    const auto fetch = [&](int step) {
      if (step < steps) {
        a_.Fetch(top, step * kDepth, stage(step));
        b_.Fetch(left, step * kDepth, stage(step) + kSliceElements);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
    };
    const auto await_next_stage = [] {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
      __syncthreads();
    };
    __syncthreads();
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
    await_next_stage();
    // Each half of a stage is read while the half before it is multiplied.
    static_assert(kDepth == 2 * kFragment);
    Fragments<A, B> early, late;
    early.Read(stage(0), 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      late.Read(stage(step), kFragment);
      sums.Add<T>(early);
      fetch(step + kStages - 1);
      await_next_stage();
      early.Read(stage(step + 1), 0);
      sums.Add<T>(late);
    }
  }

  __device__ void Write(int top, int left, Sums& sums) const {
    constexpr bool kAddsTotal = kPass == GroupedPass::kWeightGradient;
    if (kAddsTotal ? args_.accumulate : static_cast<bool>(args_.bias)) {
      const Out* addend = kAddsTotal ? out_ : args_.bias.At<Out>(0, first_output_);
      // Without a branch for the edges, many loads are in flight at once.
      sums.ForEach(top, left, [&](int row, int col, float2& sum) {
        const int64_t index = (kAddsTotal ? int64_t{min(row, m_ - 1)} * n_ : 0) + min(col, n_ - 2);
        const Two added = *reinterpret_cast<const Two*>(addend + index);
        sum.x += static_cast<float>(added.x);
        sum.y += static_cast<float>(added.y);
      });
    }
    sums.ForEach(top, left, [&](int row, int col, const float2& sum) {
      if (row < m_ && col < n_)
        *reinterpret_cast<Two*>(out_ + int64_t{row} * n_ + col) = {static_cast<Out>(sum.x),
                                                                   static_cast<Out>(sum.y)};
    });
  }

  const GroupedGemmArgs& args_;
  A a_;
  B b_;
  Out* out_;
  int64_t first_output_;
  int m_, n_, k_;
};

#endif

// Blocks draw the tiles of all groups from a counter, so one that starts late leaves the work to the others.
template <typename T, GroupedPass kPass>
__global__ void __launch_bounds__(kThreads, kBlocksEach) GroupedGemmKernel(GroupedGemmArgs args) {
#if __CUDA_ARCH__ >= 800
  extern __shared__ uint4 shared[];
  __shared__ unsigned drawn;
  const auto draw = [] {
    __syncthreads();
    if (threadIdx.x == 0) drawn = atomicAdd(&next_tile, 1);
    __syncthreads();
    return drawn;
  };
  AwaitEarlierKernels();
  unsigned tile = draw();
  unsigned earlier = 0;
  for (int index = 0; index < args.groups.count; ++index) {
    const Group<T, kPass> group(args, index);
    for (; tile < earlier + group.Tiles(); tile = draw())
      group.Compute(tile - earlier, reinterpret_cast<uint16_t*>(shared));
    earlier += group.Tiles();
  }
  // Each block draws once in vain, so this was the last draw.
  if (threadIdx.x == 0 && tile == earlier + gridDim.x - 1) next_tile = 0;
#endif
}

template <GroupedPass kPass>
void LaunchPass(const GroupedGemmArgs& args, cudaStream_t stream) {
  const bool half = args.inputs.type == Type::kF16;
  const dim3 blocks(kBlocksEach * GpuAttribute(cudaDevAttrMultiProcessorCount));
  Run(half ? GroupedGemmKernel<__half, kPass> : GroupedGemmKernel<__nv_bfloat16, kPass>,
      {blocks, dim3(kThreads), kSharedBytes}, stream, args);
}

}  // namespace

void Launch(const GroupedGemmArgs& args, cudaStream_t stream) {
  if constexpr (kBuiltForHopper) {
    if (args.on_hopper) return LaunchOnHopper(args, stream);
  }
  switch (args.pass) {
    case GroupedPass::kForward: return LaunchPass<GroupedPass::kForward>(args, stream);
    case GroupedPass::kInputGradient: return LaunchPass<GroupedPass::kInputGradient>(args, stream);
    case GroupedPass::kWeightGradient: return LaunchPass<GroupedPass::kWeightGradient>(args, stream);
  }
}

}  // namespace mplan::gpu
