// The main loop of our GEMMs for Hopper, dense and grouped. A block multiplies one tile after another. Two
// groups of four warps each sum a slab of 64 of the tile's rows. Of the other four warps, one draws the
// tiles, one fetches boxes of the operands through the TMA, and two gather the rows that are scattered over
// tokens.
//
// Clusters draw their tiles from a counter. One that starts late, because a collective holds its SMs, then
// leaves the work to the others.
//
// A GEMM has three parts:
//   a Walk (walks.cuh) says where the tiles are, and which boxes each step reads;
//   a Math (products.cuh) multiplies the boxes;
//   an Output has a Finisher for each warp. Take(sums, tile, row) empties the sums, and Finish(slice) follows
//   kSlices times. The tensor cores mostly leave the warps idle, so those calls come between the steps of the
//   next tile. Drain() frees its staging memory.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/driver.cuh"
#include "runtime/kernels/cuda/ptx.cuh"
#include "runtime/kernels/cuda/warp.cuh"

namespace mplan::gpu::sm90 {

// Operands move in boxes of 64 rows, each of the 128 bytes that one swizzle covers.
inline constexpr int kBox = 64;
inline constexpr int kRowBytes = 128;
inline constexpr int kBoxBytes = kBox * kRowBytes;
inline constexpr int kBoxesOfA = 2;
inline constexpr int kBoxesOfB = 4;
inline constexpr int kTileCols = kBoxesOfB * kBox;
inline constexpr int kStages = 4;
// The two blocks of a cluster share a tile's rows, and each fetches half of b for both.
inline constexpr int kClusterBlocks = 2;
inline constexpr int kClusterRows = kClusterBlocks * kBoxesOfA * kBox;

inline constexpr int kGroupWarps = 4;
inline constexpr int kSummingWarps = kBoxesOfA * kGroupWarps;
inline constexpr int kThreads = (kSummingWarps + kGroupWarps) * kWarp;
inline constexpr int kWarpRows = kBox / kGroupWarps;
inline constexpr int kStagingBytes = 4096;

// For each run of eight columns, a thread has two of row lane / 4, then the two that lie eight rows lower.
using Sums = float[kWarpRows * kTileCols / kWarp];

struct Tile {
  int group = 0;
  int row = 0;
  int row_end = 0;
  int col = 0;
  int steps = 0;  // 0: there is nothing to do. Below that, no tile follows.
  int first = 0;  // Where the sums run over a group's rows, the first of them and their number.
  int count = 0;

  // The blocks take the slabs in turn, so that a group's last rows keep each busy for half as long.
  __device__ int RowOfSlab(int slab) const {
    return row + (slab * kClusterBlocks + static_cast<int>(blockIdx.x % kClusterBlocks)) * kBox;
  }
};

// A box's corner in a tensor map of bytes.
struct Box {
  int byte;
  int row;
  int outer;
};

// The tiles that may have been drawn while one is still in work: one for each stage, and two more.
inline constexpr int kDraws = 2 * kStages;

struct Shared {
  std::byte boxes[kStages][kBoxesOfA + kBoxesOfB][kBoxBytes];
  std::byte staging[kSummingWarps][kStagingBytes];
  cutlass::arch::ClusterTransactionBarrier filled[kStages];
  cutlass::arch::ClusterBarrier emptied[kStages];
  cutlass::arch::ClusterTransactionBarrier drawn[kDraws];
  cutlass::arch::ClusterBarrier wanted;
  Tile tiles[kDraws];
};

// A place in the ring of stages.
struct Cursor {
  unsigned count = 0;

  __device__ unsigned stage() const { return count % kStages; }
  __device__ unsigned phase() const { return count / kStages % 2; }
};

// With `tokens`, row r of a is row tokens[r] of this matrix.
struct Gathered {
  const std::byte* data = nullptr;
  const int32_t* tokens = nullptr;
  int row_bytes = 0;
};

template <typename Walk, typename Math, typename Output>
struct Gemm {
  CUtensorMap a;
  CUtensorMap b;
  Gathered gathered;
  Walk walk;
  Math math;
  Output output;
};

// These kernels run one at a time, on the main stream.
static __device__ unsigned next_tile = 0;

__device__ inline void Publish(Shared& shared, unsigned draw, const Tile& tile) {
  uint32_t words[sizeof tile / sizeof(uint32_t)];
  memcpy(words, &tile, sizeof tile);
  for (int block = 0; block < kClusterBlocks; ++block) {
    shared.drawn[draw].arrive_and_expect_tx(sizeof tile, block, true);
    uint32_t to = ptx::SharedAddress(&shared.tiles[draw]);
#pragma unroll
    for (const uint32_t word : words) {
      cute::store_shared_remote(word, to, ptx::SharedAddress(&shared.drawn[draw]), block);
      to += sizeof word;
    }
  }
}

// Tiles are numbered down the columns of one band after another, back and forth, so that those in work at one
// time share their operands in the cache.
__device__ void DrawTiles(const auto& walk, Shared& shared) {
  constexpr int kBand = 8;
  const int down = walk.Down();
  const int across = walk.across;
  for (unsigned count = 0;;) {
    int index = 0;
    // Each cluster draws once in vain, and the last of those draws leaves the counter at 0 again.
    if (Lane() == 0) index = atomicInc(&next_tile, down * across + gridDim.x / kClusterBlocks - 1);
    index = FromLane(index, 0);
    Tile tile = {.steps = -1};
    if (index < down * across) {
      const int band = index / (kBand * across);
      const int top = band * kBand;
      const int height = min(kBand, down - top);
      const int within = index - top * across;
      tile =
          walk.Locate(top + within % height, band % 2 == 0 ? within / height : across - 1 - within / height);
    }
    if (tile.steps == 0) continue;
    if (Lane() == 0) Publish(shared, count % kDraws, tile);
    if (tile.steps < 0) return;
    shared.wanted.wait(count++ % 2);
  }
}

__device__ void ForEachTile(Shared& shared, const auto& body) {
#pragma unroll 1
  for (unsigned count = 0;; ++count) {
    shared.drawn[count % kDraws].wait(count / kDraws % 2);
    asm volatile("" ::: "memory");
    const Tile& tile = shared.tiles[count % kDraws];
    if (tile.steps < 0) return;
    body(tile);
  }
}

__device__ void Fetch(const auto& gemm, Shared& shared) {
  constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  constexpr int kOwnBoxes = kBoxesOfB / kClusterBlocks;
  // A tile that is drawn earlier is kept from a cluster that has none.
  constexpr int kStepsToDraw = 3;
  const int first_box = blockIdx.x % kClusterBlocks * kOwnBoxes;
  Cursor cursor;
  ForEachTile(shared, [&](const Tile tile) {
    int slabs = 0;
    for (int slab = 0; slab < kBoxesOfA; ++slab)
      slabs += gemm.gathered.tokens == nullptr && tile.RowOfSlab(slab) < tile.row_end ? 1 : 0;
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step, ++cursor.count) {
      auto& boxes = shared.boxes[cursor.stage()];
      auto& filled = shared.filled[cursor.stage()];
      auto* const barrier = reinterpret_cast<uint64_t*>(&filled);
      shared.emptied[cursor.stage()].wait(cursor.phase() ^ 1);
      filled.arrive_and_expect_tx((slabs + kBoxesOfB) * kBoxBytes);
#pragma unroll
      for (int slab = 0; slab < kBoxesOfA; ++slab) {
        const Box box = gemm.walk.OfA(tile, step, tile.RowOfSlab(slab));
        if (slab < slabs)
          cute::SM90_TMA_LOAD_3D::copy(&gemm.a, barrier, kHint, boxes[slab], box.byte, box.row, box.outer);
      }
#pragma unroll
      for (int own = 0; own < kOwnBoxes; ++own) {
        const Box box = gemm.walk.OfB(tile, step, first_box + own);
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(&gemm.b, barrier, (1 << kClusterBlocks) - 1, kHint,
                                               boxes[kBoxesOfA + first_box + own], box.byte, box.row,
                                               box.outer);
      }
      if (first_box == 0 && step == max(tile.steps - kStepsToDraw, 0)) shared.wanted.arrive();
    }
  });
}

// The TMA cannot follow indices, so two warps copy a's boxes in the same swizzle, each four rows at a time.
// Beside the tensor cores a warp issues only about 150 instructions in a step, so every one counts.
class Gatherer {
 public:
  __device__ Gatherer(const Gathered& from, Shared& shared, int warp)
      : from_(from), shared_(shared), warp_(warp) {}

  // The tile's rows are tokens. A warp takes a slab, and repeats the last row beyond its group's end.
  __device__ void OfRows(const Tile& tile) {
    const int steps = tile.steps;
    const int corner = tile.RowOfSlab(warp_);
    const bool is_used = corner < tile.row_end;
    unsigned tokens[kBox / kRowsAtOnce];
#pragma unroll
    for (int i = 0; i < kBox / kRowsAtOnce; ++i)
      tokens[i] = from_.tokens[min(corner + i * kRowsAtOnce + OwnRow(), tile.row_end - 1)];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int byte = step * kRowBytes + Piece() * kPieceBytes;
      const bool exists = byte < from_.row_bytes;
      const uint64_t column = Opaque(reinterpret_cast<uint64_t>(from_.data) + (exists ? byte : 0));
      const unsigned pitch = Opaque(from_.row_bytes);
      const Places places = AwaitPlaces(warp_ * kBox);
      if (is_used) {
#pragma unroll
        for (int i = 0; i < kBox / kRowsAtOnce; ++i)
          places.Copy(i, column + uint64_t{tokens[i]} * pitch, exists);
      }
      Arrive();
    }
  }

  // The sums run over tokens, and end with the group's last. A warp takes half of a step's, for both slabs.
  __device__ void OfSums(const Tile& tile) {
    constexpr int kSlabDistance = kClusterBlocks * kRowBytes;
    const int steps = tile.steps;
    const int byte = 2 * tile.RowOfSlab(0) + Piece() * kPieceBytes;
    const bool has_first = byte < from_.row_bytes, has_second = byte + kSlabDistance < from_.row_bytes;
    const uint64_t column = Opaque(reinterpret_cast<uint64_t>(from_.data) + byte);
    const unsigned pitch = Opaque(from_.row_bytes);
    const int first_row = tile.count - steps * kBox + warp_ * kWarp + Piece() * kRowsAtOnce + OwnRow();
    const int32_t* const tokens = from_.tokens + tile.first + first_row;
    const auto fetch = [&]<bool kHasGaps>(int token_of_lane) {
      const Places places = AwaitPlaces(warp_ * kWarp);
#pragma unroll
      for (int i = 0; i < kWarp / kRowsAtOnce; ++i) {
        const int token = __shfl_sync(~0U, token_of_lane, i, kPieces);
        const bool exists = !kHasGaps || token >= 0;
        const uint64_t source = column + uint64_t{exists ? static_cast<unsigned>(token) : 0} * pitch;
        if (has_first) places.Copy(i, source, exists);
        if (has_second) places.Copy(kBox / kRowsAtOnce + i, source + kSlabDistance, exists);
      }
      Arrive();
    };
    // Beside the totals' traffic, a load takes longer than a step. So tokens come a batch of steps ahead.
    constexpr int kBatch = 3;
    int later[kBatch];
    const auto look_up = [&](int first_step) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        later[i] = first_step + i < steps ? tokens[(first_step + i) * kBox] : 0;
    };
    const int first_token = first_row >= 0 ? *tokens : -1;
    look_up(1);
    fetch.template operator()<true>(first_token);
#pragma unroll 1
    for (int step = 1; step < steps; step += kBatch) {
      int now[kBatch];
      memcpy(now, later, sizeof now);
      look_up(step + kBatch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (step + i < steps) fetch.template operator()<false>(now[i]);
      }
    }
  }

 private:
  static constexpr int kPieceBytes = sizeof(uint4);
  static constexpr int kPieces = kRowBytes / kPieceBytes;
  static constexpr int kRowsAtOnce = kWarp / kPieces;

  __device__ static int Piece() { return Lane() % kPieces; }
  __device__ static int OwnRow() { return Lane() / kPieces; }

  // A value that nvcc cannot see through. It would take an address apart, and join the parts for each copy.
  template <typename T>
  __device__ static T Opaque(T value) {
    return __shfl_sync(~0U, value, Lane());
  }

  // Where this thread's piece goes, in the first two runs of rows. The swizzle then repeats.
  struct Places {
    uint32_t of_run[2];

    // Zeros arrive unless the source `exists`.
    __device__ void Copy(int run, uint64_t source, bool exists) const {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(of_run[run % 2] +
                                                                         run / 2 * kPieces * kRowBytes),
                   "l"(source), "r"(exists ? kPieceBytes : 0));
    }
  };

  // From that row of a's boxes on.
  __device__ Places AwaitPlaces(int first_row) const {
    const uint32_t start = ptx::SharedAddress(shared_.boxes[cursor_.stage()][0]) + first_row * kRowBytes;
    const auto place = [start](int row) {
      return Opaque(start + row * kRowBytes + (Piece() ^ row) * kPieceBytes);
    };
    const Places places = {place(OwnRow()), place(kRowsAtOnce + OwnRow())};
    shared_.emptied[cursor_.stage()].wait(cursor_.phase() ^ 1);
    return places;
  }

  __device__ void Arrive() {
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&shared_.filled[cursor_.stage()]));
    ++cursor_.count;
  }

  const Gathered& from_;
  Shared& shared_;
  int warp_;
  Cursor cursor_;
};

// A summing warp's view of the ring.
class Stages {
 public:
  __device__ Stages(Shared& shared, int warp) : shared_(shared), warp_(warp) {}

  __device__ void Await() const { shared_.filled[cursor_.stage()].wait(cursor_.phase()); }
  __device__ const std::byte* a() const { return shared_.boxes[cursor_.stage()][warp_ / kGroupWarps]; }
  __device__ const std::byte* b() const { return shared_.boxes[cursor_.stage()][kBoxesOfA]; }
  __device__ std::byte* staging() const { return shared_.staging[warp_]; }
  __device__ void Advance() { ++cursor_.count; }
  // The stage before the current one.
  __device__ void Release() const {
    shared_.emptied[Cursor{cursor_.count - 1}.stage()].arrive(Lane(), Lane() < kClusterBlocks);
  }

 private:
  Shared& shared_;
  int warp_;
  Cursor cursor_;
};

template <typename Walk, typename Math, typename Output>
__device__ void Multiply(const Gemm<Walk, Math, Output>& gemm, Shared& shared, int warp) {
  constexpr int kSlices = Output::Finisher::kSlices;
  Stages stages(shared, warp);
  typename Output::Finisher finisher(gemm.output, stages.staging());
  Sums sums;
  int slice = kSlices;
  const auto finish_rest = [&] {
#pragma unroll 1
    while (slice < kSlices) finisher.Finish(slice++);
  };
  ForEachTile(shared, [&](const Tile& tile) {
    const int steps = FromLane(tile.steps, 0);
    const int slab_row = FromLane(tile.RowOfSlab(warp / kGroupWarps), 0);
    const int row = slab_row + warp % kGroupWarps * kWarpRows;
    if (slab_row >= FromLane(tile.row_end, 0)) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        stages.Await();
        stages.Advance();
        stages.Release();
      }
      return;
    }
    if constexpr (Math::kLeavesWarpsIdle) {
      int credit = 0;  // Spreads the slices evenly over the steps.
      gemm.math.Sum(stages, steps, sums, [&] {
#pragma unroll 1
        for (credit += kSlices + 1; credit >= steps && slice < kSlices; credit -= steps)
          finisher.Finish(slice++);
      });
      finisher.Take(sums, tile, row);
      slice = 0;
    } else {
      gemm.math.Sum(stages, steps, sums, tile, row, gemm.gathered.tokens);
      finisher.Take(sums, tile, row);
#pragma unroll
      for (int next = 0; next < kSlices; ++next) finisher.Finish(next);
      finisher.Drain();
    }
  });
  if constexpr (Math::kLeavesWarpsIdle) {
    finish_rest();
    finisher.Drain();
  }
}

template <typename Walk, typename Math, typename Output>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    GemmKernel(const __grid_constant__ Gemm<Walk, Math, Output> gemm) {
  Shared& shared = *reinterpret_cast<Shared*>(ptx::SharedMemory());
  // Through a shuffle, which tells the compiler that a warp's threads agree on it.
  const int warp = FromLane(threadIdx.x / kWarp, 0);
  const bool gathers = gemm.gathered.tokens != nullptr;
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1 + (gathers ? kBoxesOfA * kWarp : 0));
    shared.emptied[threadIdx.x].init(kClusterBlocks * kSummingWarps);
  }
  if (threadIdx.x == 0) shared.wanted.init(1);
  if (threadIdx.x < kDraws) {
    shared.drawn[threadIdx.x].init(1);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();
  AwaitEarlierKernels();
  if (warp < kSummingWarps) {
    cutlass::arch::warpgroup_reg_alloc<224>();
    Multiply(gemm, shared, warp);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<56>();
    const int role = warp - kSummingWarps;
    if (role < kBoxesOfA) {
      Gatherer gatherer(gemm.gathered, shared, role);
      const auto gather = [&](const Tile& tile) {
        Walk::kSumsOverRows ? gatherer.OfSums(tile) : gatherer.OfRows(tile);
      };
      if (gathers) ForEachTile(shared, gather);
    } else if (role == kBoxesOfA) {
      if (cute::elect_one_sync() != 0) Fetch(gemm, shared);
    } else if (blockIdx.x % kClusterBlocks == 0) {
      DrawTiles(gemm.walk, shared);
    }
    __syncwarp();
  }
  // A block's barriers must outlive the other's last arrival at them.
  cute::cluster_sync();
}

// `count` matrices of `rows`, each `outer_bytes` after the one before. They may overlap.
struct Stack {
  const void* data;
  int64_t row_bytes;
  int64_t rows;
  int64_t count = 1;
  int64_t outer_bytes = rows * row_bytes;
};

// What lies outside a matrix reads as zero, and is not written.
inline CUtensorMap MapOf(const Stack& stack, int element_bytes = 1, unsigned box_row_bytes = kRowBytes,
                         unsigned box_rows = kBox) {
  static const auto encode = DriverFunction<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {size(stack.row_bytes / element_bytes), size(stack.rows), size(stack.count)};
  const cuuint64_t strides[] = {size(stack.row_bytes), size(stack.outer_bytes)};
  const cuuint32_t box[] = {box_row_bytes / element_bytes, box_rows, 1};
  const cuuint32_t steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3,
             const_cast<void*>(stack.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_row_bytes == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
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

template <typename Walk, typename Math, typename Output>
void RunGemm(const Stack& a, const int32_t* tokens, const Stack& b, const Walk& walk, const Math& math,
             const Output& output, cudaStream_t stream) {
  const int clusters = std::min<int64_t>(walk.MostDown() * walk.across, Clusters());
  const Gathered gathered = {static_cast<const std::byte*>(a.data), tokens, static_cast<int>(a.row_bytes)};
  Run(GemmKernel<Walk, Math, Output>, {dim3(clusters * kClusterBlocks), dim3(kThreads), sizeof(Shared)},
      stream, Gemm<Walk, Math, Output>{MapOf(a), MapOf(b), gathered, walk, math, output});
}

}  // namespace mplan::gpu::sm90
