// Rotary positions.
#include "runtime/kernels/fp8/cast.cuh"
#include "runtime/kernels/movement/kernels.h"
#include "runtime/kernels/rope/kernels.h"

namespace mplan::gpu {
namespace {

__global__ void RopeTableKernel(RopeTableArgs args) {
  AwaitEarlierKernels();
  const int64_t half = args.out.cols / 2;
  const int64_t position = FlatIndex() / half;
  const int64_t i = FlatIndex() % half;
  if (position >= args.out.rows) return;
  const float angle = static_cast<float>(position) * args.frequencies[i];
  float sine, cosine;
  sincosf(angle, &sine, &cosine);
  *args.out.At<float>(position, i) = args.amplitude * cosine;
  *args.out.At<float>(position, half + i) = args.amplitude * sine;
}

// The products that may fuse are spelt out, so that a cast after the turn changes none of its bits.
template <bool kWide>
__device__ void Turn(const RopeArgs& args, int64_t row, unsigned within, Floats& first, Floats& second) {
  const unsigned half = args.table.cols / 2;
  const float* angles = args.table.At<float>(args.positions[row], within);
  const Floats cosines = Unpack(Load<kWide>(angles, half - within));
  const Floats sines = Unpack(Load<kWide>(angles + half, half - within));
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float sine = args.inverse ? -sines[i] : sines[i];
    const float a = first[i], b = second[i];
    first[i] = fmaf(a, cosines[i], -(b * sine));
    second[i] = fmaf(b, cosines[i], a * sine);
  }
}

// A thread takes a chunk from each half of one head.
template <typename T, bool kWide>
__global__ void RopeKernel(RopeArgs args) {
  AwaitEarlierKernels();
  const unsigned half = args.table.cols / 2;
  const unsigned padded_half = ChunksIn(half) * kChunk;
  const Place place = PlaceInChunkGrid(args.heads * padded_half);
  const int64_t row = place.row;
  if (row >= args.x.rows) return;
  const unsigned within = static_cast<unsigned>(place.col) % padded_half;
  const unsigned col = static_cast<unsigned>(place.col) / padded_half * args.head_size + within;
  const int left = half - within;

  Floats first = Unpack(Load<kWide>(args.x.At<T>(row, col), left));
  Floats second = Unpack(Load<kWide>(args.x.At<T>(row, col + half), left));
  Turn<kWide>(args, row, within, first, second);
  Store<kWide>(args.out.At<T>(row, col), left, first);
  Store<kWide>(args.out.At<T>(row, col + half), left, second);
}

// Wide enough for neighbouring heads to share their angles in the cache.
using RopeTile = Tile<64, 128>;

// Its grid covers the heads' first halves. With four blocks on a multiprocessor, its registers would spill.
__global__ void __launch_bounds__(RopeTile::kThreads, 3) RopeCastKernel(RopeCastArgs args) {
  AwaitEarlierKernels();
  const auto& [rope, result] = args;
  const unsigned half = rope.head_size / 2;
  Place corner = RopeTile::Corner(result.cols / 2);
  const unsigned head = static_cast<unsigned>(corner.col) / half;
  const unsigned within = static_cast<unsigned>(corner.col) % half;
  corner.col += head * half;
  const auto load = [&](int64_t row, int64_t col, Floats* halves) {
    halves[0] = LoadBf16(rope.x, row, col);
    halves[1] = LoadBf16(rope.x, row, col + half);
  };
  Caster<true> cast(result);
  const bool inside = corner.row < result.rows && corner.col < result.cols;
  if (inside && head < rope.heads) {
    CastPatches<2>(cast, result, corner, half, [&](int64_t row, int64_t col, Floats* halves) {
      load(row, col, halves);
      Turn<true>(rope, row, within, halves[0], halves[1]);
    });
  } else if (inside) {
    CastPatches<2>(cast, result, corner, half, load);
  }
  cast.Report(result.amax);
}

}  // namespace

void Launch(const RopeTableArgs& args, cudaStream_t stream) {
  Run(RopeTableKernel, FlatGrid(args.out.rows * args.out.cols / 2), stream, args);
}

void Launch(const RopeCastArgs& args, cudaStream_t stream) {
  Run(RopeCastKernel, RopeTile::GridOver(args.result.rows, args.result.cols / 2), stream, args);
}

void Launch(const RopeArgs& args, cudaStream_t stream) {
  const int64_t half = args.table.cols / 2;
  // Heads that turn only in part are copied whole, and the kernel then overwrites that part.
  const int64_t rotated = args.head_size == args.table.cols ? args.heads * args.table.cols : 0;
  const bool wide =
      AllWide({args.x, args.table, args.out}) && half % kChunk == 0 && args.head_size % kChunk == 0;
  WithLayout(args.x.type, wide, [&]<typename T, bool kWide>() {
    constexpr int64_t kBytes = sizeof(T);
    if (args.out.data != args.x.data && rotated < args.x.cols) {
      Launch(CopyArgs{.x = reinterpret_cast<const std::byte*>(args.x.At<T>(0, rotated)),
                      .out = reinterpret_cast<std::byte*>(args.out.At<T>(0, rotated)),
                      .rows = args.x.rows,
                      .width = (args.x.cols - rotated) * kBytes,
                      .x_stride = args.x.cols * kBytes,
                      .out_stride = args.x.cols * kBytes},
             stream);
    }
    Run(RopeKernel<T, kWide>, FlatGrid(args.x.rows * args.heads * ChunksIn(half)), stream, args);
  });
}

}  // namespace mplan::gpu
