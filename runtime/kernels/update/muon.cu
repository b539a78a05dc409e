// Muon, but for the GEMMs of its iteration.
#include "runtime/kernels/update/kept.cuh"
#include "runtime/kernels/update/kernels.h"
#include "schema/workspace.h"

namespace mplan::gpu {
namespace {

struct Momentum {
  float keep, take;

  explicit Momentum(double momentum)
      : keep(static_cast<float>(momentum)), take(static_cast<float>(1 - momentum)) {}
  __device__ Floats Mix(const Floats& mean, const Floats& gradients) const {
    return mean * keep + gradients * take;
  }
};

template <typename T, bool kWide>
__global__ void DirectionKernel(MuonDirectionArgs args, Momentum momentum) {
  AwaitEarlierKernels();
  const int64_t first = FlatIndex() * kChunk;
  if (first >= args.out.cols) return;
  Floats direction;
  if (args.state->skipped == 0) {
    const Floats gradients = LoadKept<kWide>(args.gradients, first) * args.state->gradient_multiplier;
    direction = momentum.Mix(LoadKept<kWide>(args.momentum_buffer, first), gradients);
    if (args.nesterov) direction = momentum.Mix(direction, gradients);
  }
  Store<T, kWide>(args.out, 0, first, direction);
}

template <typename T, bool kWide>
__global__ void UpdateKernel(MuonUpdateArgs args, Momentum momentum) {
  AwaitEarlierKernels();
  const bool updates = args.state->skipped == 0;
  const int64_t update = args.state->updates;
  const float multiplier = args.state->gradient_multiplier;
  const double rate = args.state->learning_rate * args.lr_factor;
  const auto shrink = static_cast<float>(1 - rate * args.weight_decay);
  UpdateChecksums sums;
  for (int64_t first = FlatIndex() * kChunk; first < args.master.values.cols;
       first += ThreadsInGridRow() * kChunk) {
    Floats master = sums.ReadMaster<T, kWide>(args.master, first, static_cast<bool>(args.weights));
    Floats mean = sums.Read<kWide>(1, args.momentum_buffer, first);
    if (updates) {
      mean = momentum.Mix(mean, LoadKept<kWide>(args.gradients, first) * multiplier);
      master = master * shrink + LoadKept<kWide>(args.direction, first) * static_cast<float>(-rate);
      if (args.weights) Store<T, kWide>(args.weights, 0, first, master);
      master = StoreMaster<kWide>(args.master, first, master, args.seed, update);
      mean = StoreKept<kWide>(args.momentum_buffer, first, mean, args.seed, update, Rounded::kExpAvg);
    }
    sums.Wrote<kWide>(0, args.master.values, first, master);
    sums.Wrote<kWide>(1, args.momentum_buffer, first, mean);
  }
  sums.AddTo(args.checksums);
}

// A row of blocks works on one matrix.
Grid MatrixGrid(const MatrixPlaces& places) {
  const int64_t blocks =
      std::min(CeilDiv(places.elements(), int64_t{kFlatThreads} * kChunk), kMaxPartialSums);
  return {dim3(blocks, places.count), dim3(kFlatThreads)};
}

template <typename T>
__global__ void GatherKernel(GatherMatricesArgs args) {
  AwaitEarlierKernels();
  const int64_t elements = args.places.elements();
  T* const whole = static_cast<T*>(args.whole) + blockIdx.y * elements;
  float squares = 0;
  for (int64_t i = FlatIndex(); i < elements; i += ThreadsInGridRow()) {
    const T value = static_cast<const T*>(args.x.data)[args.places.Of(blockIdx.y, i)];
    whole[i] = value;
    squares = fmaf(static_cast<float>(value), static_cast<float>(value), squares);
  }
  squares = BlockSum(squares);
  if (threadIdx.x == 0) args.partials[blockIdx.y * gridDim.x + blockIdx.x] = squares;
}

// Every block adds the partial sums in the same order.
template <typename T>
__global__ void NormalizeKernel(GatherMatricesArgs args) {
  AwaitEarlierKernels();
  float squares = 0;
  for (unsigned i = threadIdx.x; i < gridDim.x; i += blockDim.x)
    squares += args.partials[blockIdx.y * gridDim.x + i];
  const float norm = fmaxf(sqrtf(BlockSum(squares)), args.least_norm);
  const int64_t elements = args.places.elements();
  T* const whole = static_cast<T*>(args.whole) + blockIdx.y * elements;
  for (int64_t i = FlatIndex(); i < elements; i += ThreadsInGridRow())
    whole[i] = static_cast<T>(static_cast<float>(whole[i]) / norm);
}

template <typename T>
__global__ void ScatterKernel(ScatterMatricesArgs args) {
  AwaitEarlierKernels();
  const int64_t elements = args.places.elements();
  const T* const whole = static_cast<const T*>(args.whole) + blockIdx.y * elements;
  for (int64_t i = FlatIndex(); i < elements; i += ThreadsInGridRow()) {
    const T value = static_cast<T>(static_cast<float>(whole[i]) * args.scale);
    T* const first = static_cast<T*>(args.out.data) + args.places.Of(blockIdx.y, i);
    for (int64_t copy = 0; copy < args.places.copies(); ++copy)
      first[copy * args.places.part_stride()] = value;
  }
}

}  // namespace

void Launch(const MuonDirectionArgs& args, cudaStream_t stream) {
  WithLayout(args.out.type, AllWide({args.gradients, args.momentum_buffer, args.out}),
             [&]<typename T, bool kWide>() {
               Run(DirectionKernel<T, kWide>, ChunkGrid(1, args.out.cols), stream, args,
                   Momentum(args.momentum));
             });
}

void Launch(const MuonUpdateArgs& args, cudaStream_t stream) {
  const bool wide =
      IsWide(args.master) && AllWide({args.gradients, args.direction, args.momentum_buffer, args.weights});
  WithLayout(args.weights.type, wide, [&]<typename T, bool kWide>() {
    Run(UpdateKernel<T, kWide>, ChecksumGrid(ChunksIn(args.master.values.cols)), stream, args,
        Momentum(args.momentum));
  });
}

void Launch(const GatherMatricesArgs& args, cudaStream_t stream) {
  WithType(args.x.type, [&]<typename T>() {
    Run(GatherKernel<T>, MatrixGrid(args.places), stream, args);
    Run(NormalizeKernel<T>, MatrixGrid(args.places), stream, args);
  });
}

void Launch(const ScatterMatricesArgs& args, cudaStream_t stream) {
  WithType(args.out.type,
           [&]<typename T>() { Run(ScatterKernel<T>, MatrixGrid(args.places), stream, args); });
}

}  // namespace mplan::gpu
