// From token ids to vectors, and back.
#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/tokens/kernels.h"

namespace mplan::gpu {
namespace {

// A thread looks up several rows, because each load must first wait for its id.
constexpr int kEmbedRows = 2;

template <typename T, bool kWide>
__global__ void EmbedKernel(EmbedArgs args) {
  AwaitEarlierKernels();
  const auto [group, col] = PlaceInChunkGrid(args.out.cols);
  const int64_t first = group * kEmbedRows;
  int64_t ids[kEmbedRows];
  Chunk<T> found[kEmbedRows];
#pragma unroll
  for (int i = 0; i < kEmbedRows; ++i)
    ids[i] = first + i < args.out.rows ? args.ids[first + i] - args.first_id : -1;
#pragma unroll
  for (int i = 0; i < kEmbedRows; ++i) {
    if (ids[i] >= 0 && ids[i] < args.table.rows) found[i] = Load<T, kWide>(args.table, ids[i], col);
  }
#pragma unroll
  for (int i = 0; i < kEmbedRows; ++i) {
    if (first + i >= args.out.rows) return;
    const Floats addend = Unpack(Load<T, kWide>(args.addend, first + i, col));
    Store<T, kWide>(args.out, first + i, col, Unpack(found[i]) * args.scale + addend);
  }
}

// The backward pass sorts the rows by id, so that each run of equal ids has one owner and a fixed
// order. A thread adds up a short run alone; a whole block shares a longer one.
constexpr int kShortRun = 32;
constexpr int kLongRunWarps = 16;

struct SortedRows {
  const uint32_t* ids;  // Other members' ids and the padding's have become the table's row count.
  const uint32_t* rows;
  int64_t count;

  __device__ bool Holds(int64_t place, uint32_t id) const {
    return place >= 0 && place < count && ids[place] == id;
  }

  // The first place in [low, high) whose id is not below `id`, or `high`.
  __device__ int64_t FirstFrom(uint32_t id, int64_t low, int64_t high) const {
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (ids[middle] < id) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

__device__ uint32_t SortingId(const EmbedBackwardArgs& args, int64_t row) {
  const int64_t token = args.ids[row];
  const int64_t id = token - args.first_id;
  return token != args.pad_token && id >= 0 && id < args.d_table.rows ? id : args.d_table.rows;
}

// A radix sort leaves so few rows to a single block. Counting each row's predecessors takes more work, but
// all multiprocessors share it.
constexpr uint32_t kMaxCountedRows = 8192;

// A block places one row for each lane, and its warps share the rows to compare them with.
__global__ void __launch_bounds__(kMaxThreads)
    CountingSortKernel(EmbedBackwardArgs args, uint32_t* ids, uint32_t* rows) {
  __shared__ uint4 keys_in_fours[kMaxCountedRows / 4];
  auto* const keys = reinterpret_cast<uint32_t*>(keys_in_fours);
  AwaitEarlierKernels();
  const uint32_t count = args.d_out.rows;
  const uint32_t padded = gridDim.x * kWarp;
#pragma unroll 4
  for (uint32_t row = threadIdx.y * kWarp + threadIdx.x; row < padded; row += kMaxThreads)
    keys[row] = row < count ? SortingId(args, row) * kMaxCountedRows + row : UINT32_MAX;
  __syncthreads();
  const uint32_t row = blockIdx.x * kWarp + threadIdx.x;
  const uint32_t key = keys[row];
  float earlier = 0;
#pragma unroll 4
  for (uint32_t four = threadIdx.y; four < padded / 4; four += kMaxThreads / kWarp) {
    const uint4 others = keys_in_fours[four];
    for (const uint32_t other : {others.x, others.y, others.z, others.w}) {
      if (other < key) ++earlier;
    }
  }
  const auto place = static_cast<uint32_t>(SumDownBlock<kMaxThreads / kWarp>(earlier));
  if (threadIdx.y != 0 || row >= count) return;
  ids[place] = key / kMaxCountedRows;
  rows[place] = row;
}

__global__ void NumberRowsKernel(EmbedBackwardArgs args, uint32_t* ids, uint32_t* rows) {
  AwaitEarlierKernels();
  const int64_t row = FlatIndex();
  if (row >= args.d_out.rows) return;
  ids[row] = SortingId(args, row);
  rows[row] = row;
}

template <typename T, bool kWide>
__global__ void AddShortRunsKernel(Matrix d_out, Matrix d_table, SortedRows sorted, float scale) {
  AwaitEarlierKernels();
  const auto [start, col] = PlaceInChunkGrid(d_out.cols);
  if (start >= sorted.count) return;
  const uint32_t id = sorted.ids[start];
  if (id == d_table.rows || sorted.Holds(start - 1, id) || sorted.Holds(start + kShortRun, id)) return;
  const Chunk<float> before = Load<float, kWide>(d_table, id, col);
  Floats sum;
  for (int64_t place = start; sorted.Holds(place, id); ++place) {
    sum = sum + Unpack(Load<T, kWide>(d_out, sorted.rows[place], col));
  }
  Store<float, kWide>(d_table, id, col, Unpack(before) + sum * scale);
}

// A long run covers a multiple of kShortRun, and belongs to the blocks of the first that it covers.
template <typename T, bool kWide>
__global__ void __launch_bounds__(kWarp* kLongRunWarps)
    AddLongRunsKernel(Matrix d_out, Matrix d_table, SortedRows sorted, float scale) {
  AwaitEarlierKernels();
  const int64_t probe = int64_t{blockIdx.x} * kShortRun;
  const uint32_t id = sorted.ids[probe];
  const bool spreads = sorted.Holds(probe - kShortRun / 2, id) || sorted.Holds(probe + kShortRun / 2, id);
  if (id == d_table.rows || !spreads || sorted.Holds(probe - kShortRun, id)) return;
  const int64_t start = sorted.FirstFrom(id, max(probe - kShortRun, int64_t{0}), probe);
  if (!sorted.Holds(start + kShortRun, id)) return;
  const int64_t end = sorted.FirstFrom(id + 1, start, sorted.count);

  const int64_t col = (int64_t{blockIdx.y} * kWarp + threadIdx.x) * kChunk;
  Floats sum;
  if (col < d_out.cols) {
#pragma unroll 4
    for (int64_t place = start + threadIdx.y; place < end; place += kLongRunWarps) {
      sum = sum + Unpack(Load<kWide>(d_out.At<T>(sorted.rows[place], col), d_out.cols - col));
    }
  }
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum[i] = SumDownBlock<kLongRunWarps>(sum[i]);
  if (threadIdx.y != 0 || col >= d_out.cols) return;
  Store<float, kWide>(d_table, id, col, Unpack(Load<float, kWide>(d_table, id, col)) + sum * scale);
}

SortedRows SortRows(const EmbedBackwardArgs& args, cudaStream_t stream) {
  const int64_t count = args.d_out.rows;
  const int64_t pitch = RoundUp(count, 64);
  auto* lists = reinterpret_cast<uint32_t*>(args.workspace);
  cub::DoubleBuffer<uint32_t> ids(lists, lists + pitch);
  cub::DoubleBuffer<uint32_t> rows(lists + 2 * pitch, lists + 3 * pitch);
  if (count <= kMaxCountedRows && args.d_table.rows < UINT32_MAX / kMaxCountedRows) {
    Run(CountingSortKernel, {dim3(CeilDiv(count, kWarp)), dim3(kWarp, kMaxThreads / kWarp)}, stream, args,
        ids.Current(), rows.Current());
    return {ids.Current(), rows.Current(), count};
  }
  Run(NumberRowsKernel, FlatGrid(count), stream, args, ids.Current(), rows.Current());
  size_t spare_bytes = args.workspace_bytes - 4 * pitch * sizeof(uint32_t);
  const int bits = std::bit_width(static_cast<uint64_t>(args.d_table.rows));
  Check(cub::DeviceRadixSort::SortPairs(lists + 4 * pitch, spare_bytes, ids, rows, static_cast<int>(count), 0,
                                        bits, stream),
        "sort token ids");
  return {ids.Current(), rows.Current(), count};
}

}  // namespace

void Launch(const EmbedArgs& args, cudaStream_t stream) {
  WithLayout(args.out.type, AllWide({args.table, args.addend, args.out}), [&]<typename T, bool kWide>() {
    Run(EmbedKernel<T, kWide>, ChunkGrid(CeilDiv(args.out.rows, kEmbedRows), args.out.cols), stream, args);
  });
}

void Launch(const EmbedBackwardArgs& args, cudaStream_t stream) {
  const Matrix& d_out = args.d_out;
  if (!args.accumulate)
    Launch(ZeroArgs{args.d_table.data, args.d_table.rows * args.d_table.cols * 4}, stream);
  const SortedRows sorted = SortRows(args, stream);
  const Grid long_runs{dim3(CeilDiv(d_out.rows, kShortRun), CeilDiv(d_out.cols, kWarp * kChunk)),
                       dim3(kWarp, kLongRunWarps)};
  WithLayout(d_out.type, AllWide({d_out, args.d_table}), [&]<typename T, bool kWide>() {
    Run(AddShortRunsKernel<T, kWide>, ChunkGrid(d_out.rows, d_out.cols), stream, d_out, args.d_table, sorted,
        args.scale);
    Run(AddLongRunsKernel<T, kWide>, long_runs, stream, d_out, args.d_table, sorted, args.scale);
  });
}

}  // namespace mplan::gpu
