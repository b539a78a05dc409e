// The main loop of the dense GEMMs. A block multiplies one tile after another: one warp fetches the
// operands, and two groups of four warps each sum 64 of the tile's rows. The tensor cores leave those warps
// idle, so between two steps of a tile they finish a slice of the tile before it.
//
// Clusters draw their tiles from a counter. One that starts late, because a collective holds its SMs, then
// leaves the work to the others.
//
// A Gemm has:
//   Element, and kMajorB: whether b's rows run along the sum (K), as a's do, or across it (MN);
//   kTileCols, and ColumnOfBox(col, box): which columns of b make the tile that starts at `col`;
//   Finisher, one for each warp: Take(sums, row, col) empties the sums, and Finish(slice) follows kSlices
//   times.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/driver.cuh"
#include "runtime/kernels/cuda/warp.cuh"

namespace mplan::gpu::dense {

using cute::SM90::GMMA::Major;

// Operands move in square boxes, whose rows are the 128 bytes that one swizzle covers.
inline constexpr int kBox = 64;
inline constexpr int kBoxBytes = kBox * kBox * 2;
inline constexpr int kBoxesOfA = 2;
inline constexpr int kBoxesOfB = 4;
inline constexpr int kStages = 4;
// The two blocks of a cluster take tiles one above the other, and each fetches half of b for both.
inline constexpr int kClusterBlocks = 2;
inline constexpr int kClusterRows = kClusterBlocks * kBoxesOfA * kBox;

inline constexpr int kGroupWarps = 4;
inline constexpr int kSummingWarps = kBoxesOfA * kGroupWarps;
inline constexpr int kThreads = (kSummingWarps + kGroupWarps) * kWarp;
inline constexpr int kWarpRows = kBox / kGroupWarps;
inline constexpr int kStagingBytes = 4096;

// For each run of eight columns, a thread has two of row lane / 4, then the two that lie eight rows lower.
using Sums = float[kWarpRows * kBoxesOfB * kBox / kWarp];

// The fetching warp is at most a tile for each stage ahead of those that sum.
inline constexpr int kDraws = 2 * kStages;

struct Shared {
  std::byte boxes[kStages][kBoxesOfA + kBoxesOfB][kBoxBytes];
  std::byte staging[kSummingWarps][kStagingBytes];
  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier emptied[kStages];
  cutlass::arch::ClusterTransactionBarrier drawn[kDraws];
  uint32_t tiles[kDraws];
};

// These kernels run one at a time, on the main stream.
static __device__ unsigned next_tile = 0;

// Tiles are numbered down the columns of one band after another, back and forth, so that those
// in work at one time share their operands in the cache.
struct Tiling {
  static constexpr int kBand = 8;

  int down;
  int across;
  int steps;

  // Each cluster draws once in vain, and the last of those draws leaves the counter at 0 again.
  __device__ void Draw(Shared& shared, unsigned draw) const {
    const uint32_t tile = atomicInc(&next_tile, down * across + gridDim.x / kClusterBlocks - 1);
    for (int block = 0; block < kClusterBlocks; ++block) {
      shared.drawn[draw].arrive_and_expect_tx(sizeof tile, block, true);
      cute::store_shared_remote(tile, cute::cast_smem_ptr_to_uint(&shared.tiles[draw]),
                                cute::cast_smem_ptr_to_uint(&shared.drawn[draw]), block);
    }
  }

  // Calls body(row, col) with the corner of each of this block's tiles. One thread of the cluster `draws`.
  template <int kTileCols>
  __device__ void ForEachTile(Shared& shared, bool draws, const auto& body) const {
    const int own_row = blockIdx.x % kClusterBlocks * kBoxesOfA * kBox;
#pragma unroll 1
    for (unsigned count = 0;; ++count) {
      if (draws) Draw(shared, count % kDraws);
      shared.drawn[count % kDraws].wait(count / kDraws % 2);
      const auto tile = static_cast<int>(*static_cast<volatile uint32_t*>(&shared.tiles[count % kDraws]));
      if (tile >= down * across) return;
      const int band = tile / (kBand * across);
      const int top = band * kBand;
      const int height = min(kBand, down - top);
      const int within = tile - top * across;
      const int col = band % 2 == 0 ? within / height : across - 1 - within / height;
      body((top + within % height) * kClusterRows + own_row, col * kTileCols);
    }
  }
};

// A place in the ring of stages.
struct Cursor {
  unsigned count = 0;

  __device__ unsigned stage() const { return count % kStages; }
  __device__ unsigned phase() const { return count / kStages % 2; }
};

template <typename Gemm>
struct Params {
  CUtensorMap a;
  CUtensorMap b;
  Gemm gemm;
  Tiling tiling;
};

template <typename Gemm>
__device__ void Fetch(const Params<Gemm>& params, Shared& shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  constexpr int kOwnBoxes = kBoxesOfB / kClusterBlocks;
  const int first_box = blockIdx.x % kClusterBlocks * kOwnBoxes;
  Cursor cursor;
  params.tiling.template ForEachTile<Gemm::kTileCols>(
      shared, /*draws=*/first_box == 0, [&](int row, int col) {
#pragma unroll 1
        for (int depth = 0; depth < params.tiling.steps * kBox; depth += kBox, ++cursor.count) {
          auto& boxes = shared.boxes[cursor.stage()];
          auto& filled = shared.filled[cursor.stage()];
          auto* const barrier = reinterpret_cast<uint64_t*>(&filled);
          shared.emptied[cursor.stage()].wait(cursor.phase() ^ 1);
          filled.arrive_and_expect_tx(sizeof boxes);
#pragma unroll
          for (int box = 0; box < kBoxesOfA; ++box)
            cute::SM90_TMA_LOAD_2D::copy(&params.a, barrier, kHint, boxes[box], depth, row + box * kBox);
#pragma unroll
          for (int own = 0; own < kOwnBoxes; ++own) {
            const int start = params.gemm.ColumnOfBox(col, first_box + own);
            constexpr bool kAlong = Gemm::kMajorB == Major::K;
            cute::SM90_TMA_LOAD_MULTICAST_2D::copy(&params.b, barrier, (1 << kClusterBlocks) - 1, kHint,
                                                   boxes[kBoxesOfA + first_box + own], kAlong ? depth : start,
                                                   kAlong ? start : depth);
          }
        }
      });
}

inline constexpr int kInstructionDepth = 16;

// Describes one instruction's part of an operand that starts at `box`, in units of 16 bytes.
template <Major kMajor>
__device__ uint64_t Describe(const std::byte* box, int part) {
  constexpr int kRowBytes = kBox * 2;
  constexpr int kPartBytes = kInstructionDepth * (kMajor == Major::K ? 2 : kRowBytes);
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
  descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kBoxBytes / 16;
  descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
  descriptor.reg32_[0] += (cute::cast_smem_ptr_to_uint(box) & 0x3FFFF) / 16 + part * kPartBytes / 16;
  return descriptor;
}

// Starts to add a box of a times four of b to the sums, or to replace them by that.
template <typename Gemm, size_t... kIndices>
__device__ void StartStep(const std::byte* a, const std::byte* b, bool adds, Sums& sums,
                          std::index_sequence<kIndices...> /*indices*/) {
  namespace gmma = cute::SM90::GMMA;
  using Instruction = std::conditional_t<std::is_same_v<typename Gemm::Element, __half>,
                                         gmma::MMA_64x256x16_F32F16F16_SS<Major::K, Gemm::kMajorB>,
                                         gmma::MMA_64x256x16_F32BF16BF16_SS<Major::K, Gemm::kMajorB>>;
  cute::warpgroup_arrive();
#pragma unroll
  for (int part = 0; part < kBox / kInstructionDepth; ++part) {
    Instruction::fma(Describe<Major::K>(a, part), Describe<Gemm::kMajorB>(b, part), sums[kIndices]...,
                     adds || part > 0 ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
  }
  cute::warpgroup_commit_batch();
}

template <typename Gemm>
__device__ void Multiply(const Params<Gemm>& params, Shared& shared, int warp) {
  constexpr int kSlices = Gemm::Finisher::kSlices;
  typename Gemm::Finisher finisher(params.gemm, shared.staging[warp]);
  const auto release = [&](Cursor done) {
    shared.emptied[done.stage()].arrive(Lane(), Lane() < kClusterBlocks);
  };
  const int spacing = max(1, params.tiling.steps / (kSlices + 1));
  Sums sums;
  Cursor cursor;
  int slice = kSlices;
  const auto finish_rest = [&] {
#pragma unroll 1
    while (slice < kSlices) finisher.Finish(slice++);
  };
  params.tiling.template ForEachTile<Gemm::kTileCols>(shared, /*draws=*/false, [&](int row, int col) {
#pragma unroll 1
    for (int step = 0; step < params.tiling.steps; ++step, ++cursor.count) {
      const auto& boxes = shared.boxes[cursor.stage()];
      shared.filled[cursor.stage()].wait(cursor.phase());
      StartStep<Gemm>(boxes[warp / kGroupWarps], boxes[kBoxesOfA], step > 0, sums,
                      std::make_index_sequence<std::extent_v<Sums>>());
      cute::warpgroup_wait<1>();
      if (step > 0) release({cursor.count - 1});
      if (slice < kSlices && step + 1 >= (slice + 1) * spacing) finisher.Finish(slice++);
    }
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& sum : sums) cute::warpgroup_fence_operand(sum);
    release({cursor.count - 1});
    finish_rest();
    finisher.Take(sums, row + warp * kWarpRows, col);
    slice = 0;
  });
  finish_rest();
}

template <typename Gemm>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    DenseKernel(const __grid_constant__ Params<Gemm> params) {
  extern __shared__ __align__(1024) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  // Through a shuffle, which tells the compiler that a warp's threads agree on it.
  const int warp = FromLane(threadIdx.x / kWarp, 0);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(kClusterBlocks * kSummingWarps);
  }
  if (threadIdx.x < kDraws) {
    shared.drawn[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  AwaitEarlierKernels();
  if (warp < kSummingWarps) {
    cutlass::arch::warpgroup_reg_alloc<232>();
    Multiply(params, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == kSummingWarps && cute::elect_one_sync() != 0) Fetch(params, shared);
    __syncwarp();
  }
  // A block's barriers must outlive the other's last arrival at them.
  cute::cluster_sync();
}

// What lies outside the matrix reads as zero.
inline CUtensorMap MapOf(const Matrix& matrix) {
  static const auto encode = DriverFunction<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(matrix.cols), static_cast<cuuint64_t>(matrix.rows)};
  const cuuint64_t stride = sizes[0] * 2;
  const cuuint32_t box[] = {kBox, kBox};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes, &stride, box,
                                 steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  Check(result == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describe a matrix");
  return map;
}

inline int Clusters() { return GpuAttribute(cudaDevAttrMultiProcessorCount) / kClusterBlocks; }

// Calls body<T>().
void WithElement(Type type, const auto& body) {
  if (type == Type::kF16) return body.template operator()<__half>();
  body.template operator()<__nv_bfloat16>();
}

// `cols` are those that the tiles cover.
template <typename Gemm>
void RunGemm(const Gemm& gemm, const Matrix& a, const Matrix& b, int64_t cols, cudaStream_t stream) {
  const Tiling tiling{.down = static_cast<int>(CeilDiv(a.rows, kClusterRows)),
                      .across = static_cast<int>(CeilDiv(cols, Gemm::kTileCols)),
                      .steps = static_cast<int>(CeilDiv(a.cols, kBox))};
  const int clusters = std::min(tiling.down * tiling.across, Clusters());
  Run(DenseKernel<Gemm>, {dim3(clusters * kClusterBlocks), dim3(kThreads), sizeof(Shared)}, stream,
      Params<Gemm>{MapOf(a), MapOf(b), gemm, tiling});
}

}  // namespace mplan::gpu::dense
