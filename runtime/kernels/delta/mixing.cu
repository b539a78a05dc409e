// What comes before the delta rule: the convolution, SiLU, and the norms of queries and keys. Half a warp has
// one head, and walks over a run of tokens with the last few inputs in its registers.
#include "runtime/kernels/cuda/tile.cuh"
#include "runtime/kernels/delta/kernels.h"

namespace mplan::gpu {
namespace {

constexpr int kTaps = kMaxDeltaNetTaps;
constexpr int kHeadLanes = kMaxDeltaNetHead / kChunk;
constexpr int kMixThreads = 128;
constexpr int kForwardRun = 32;

__device__ float HeadSum(const Floats& a, const Floats& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum += a[i] * b[i];
#pragma unroll
  for (int lanes = 1; lanes < kHeadLanes; lanes *= 2) sum += Exchange(sum, lanes);
  return sum;
}

__device__ void AddProduct(Floats& sum, const Floats& a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) sum[i] += a[i] * b[i];
}

// The query, key and value channels are parts 0, 1 and 2.
struct Parts {
  int widths[3];

  MPLAN_PORTABLE int Start(int part) const { return (part > 0 ? widths[0] : 0) + (part > 1 ? widths[1] : 0); }
  MPLAN_PORTABLE int Width(int part) const { return part < 2 ? widths[0] : widths[2]; }
};

MPLAN_PORTABLE Parts ChannelsOf(const DeltaNetArgs& args) {
  return {
      {args.key_heads * args.key_size, args.key_heads * args.key_size, args.value_heads * args.value_size}};
}

// What a thread reads, in order: for each token its chunk of x, then those of some gradients. The copies run
// ahead through shared memory, since the registers have no room to hide their latency.
template <typename T>
class ReadQueue {
 public:
  struct Source {
    const T* first;
    int64_t stride;
  };

  // A token has `gradients` of them, which lie `pitch` apart. Past the last token all are zero.
  __device__ void Open(Source x, int tokens, Source gradient = {}, int gradients = 0, int pitch = 0) {
    x_ = x;
    gradient_ = gradient;
    tokens_ = tokens;
    gradients_ = gradients;
    pitch_ = pitch;
    for (int slot = 0; slot < kSlots - 1; ++slot) Request(slot);
  }

  __device__ Floats Next() {
    Request((slot_ + kSlots - 1) % kSlots);
    ptx::AwaitCopies<kSlots - 1>();
    const Chunk<T> chunk = *Slot(slot_);
    slot_ = (slot_ + 1) % kSlots;
    return Unpack(chunk);
  }

  static constexpr unsigned kSlots = 8;

 private:
  __device__ static Chunk<T>* Slot(unsigned slot) {
    return &SharedAs<Chunk<T>[kSlots][kMixThreads]>()[slot][threadIdx.x];
  }

  __device__ void Request(unsigned slot) {
    ptx::StartCopy<16>(Slot(slot), item_ == 0 ? x_.first : gradient_.first + (item_ - 1) * pitch_,
                       tokens_ > 0);
    ptx::GroupCopies();
    if (item_++ < gradients_) return;
    item_ = 0;
    --tokens_;
    x_.first += x_.stride;
    gradient_.first += gradient_.stride;
  }

  Source x_, gradient_;
  int tokens_, gradients_, pitch_;
  int item_ = 0;
  unsigned slot_ = 0;
};

Grid MixGrid(const DeltaNetArgs& args, int run) {
  return {dim3(args.batch * CeilDiv(args.length, run),
               CeilDiv((2 * args.key_heads + args.value_heads) * kHeadLanes, kMixThreads)),
          dim3(kMixThreads), ReadQueue<__half>::kSlots * kMixThreads * sizeof(uint4)};
}

// One token's stages.
struct Mixed {
  Floats convolved, sigmoid, activated;
  float inverse_length;  // 1 for values.
};

// A thread's eight channels. A thread that has none computes with zeros, since its warp needs it.
template <typename T>
struct Mixer {
  __device__ Mixer(const DeltaNetArgs& the_args, int run) : args(the_args) {
    const int runs = static_cast<int>(CeilDiv(args.length, run));
    sequence = blockIdx.x / runs;
    first = static_cast<int>(blockIdx.x % runs) * run;
    end = min(first + run, args.length);
    const int slot = static_cast<int>(blockIdx.y * kMixThreads + threadIdx.x) / kHeadLanes;
    part = min(slot / args.key_heads, 2);
    head = slot - part * args.key_heads;
    size = part < 2 ? args.key_size : args.value_size;
    element = Lane() % kHeadLanes * kChunk;
    present = element < size && head < args.value_heads;
    const Parts parts = ChannelsOf(args);
    col = parts.Start(part) + head * size + element;
    scale = part == 0 ? rsqrtf(static_cast<float>(size)) : 1;

    const int filter = col + (args.members - 1) * parts.Start(part) + args.member * parts.Width(part);
    const int taps = static_cast<int>(args.filters.cols);
    const int earlier = args.Earlier(sequence, first);
#pragma unroll
    for (int delay = 0; delay < kTaps; ++delay) {
      if (!present || delay >= taps) continue;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) filters[delay][i] = *args.filters.At<T>(filter + i, taps - 1 - delay);
      if (delay > 0 && delay <= earlier)
        inputs[delay - 1] = Unpack(Load<T, true>(args.x, Row(first - delay), col));
    }
  }

  __device__ int64_t Row(int position) const { return sequence * args.length + position; }

  __device__ typename ReadQueue<T>::Source SourceIn(const Matrix& matrix, int column) const {
    return {matrix.At<T>(Row(first), column), matrix.cols};
  }

  __device__ void Write(const Matrix& matrix, int position, const Floats& values) const {
    if (present) Store<T, true>(matrix, Row(position), col, values);
  }

  // Takes the tokens in order.
  __device__ Mixed Take(int position) {
    const bool continues = args.Earlier(sequence, position) > 0;
#pragma unroll
    for (int delay = kTaps - 1; delay > 0; --delay) inputs[delay] = inputs[delay - 1];
    inputs[0] = queue.Next();
    if (!continues) {
#pragma unroll
      for (int delay = 1; delay < kTaps; ++delay) inputs[delay] = {};
    }
    Mixed mixed;
#pragma unroll
    for (int delay = 0; delay < kTaps; ++delay) AddProduct(mixed.convolved, inputs[delay], filters[delay]);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      mixed.sigmoid[i] = __fdividef(1, 1 + ptx::Exp2(-kLog2E * mixed.convolved[i]));
      mixed.activated[i] = mixed.convolved[i] * mixed.sigmoid[i];
    }
    const float squares = HeadSum(mixed.activated, mixed.activated);
    mixed.inverse_length = part < 2 ? rsqrtf(squares + 1e-6F) : 1;
    return mixed;
  }

  const DeltaNetArgs& args;
  int64_t sequence;
  int first, end;  // The run's positions.
  int part, head, size, element, col;
  bool present;
  float scale;
  ReadQueue<T> queue;
  Floats filters[kTaps];  // By how far back they reach, as are the inputs.
  Floats inputs[kTaps];
};

template <typename T>
__global__ void __launch_bounds__(kMixThreads) MixKernel(const __grid_constant__ DeltaNetArgs args) {
  AwaitEarlierKernels();
  Mixer<T> mixer(args, kForwardRun);
  mixer.queue.Open(mixer.SourceIn(args.x, mixer.col), mixer.present ? mixer.end - mixer.first : 0);
#pragma unroll 4
  for (int position = mixer.first; position < mixer.end; ++position) {
    const Mixed mixed = mixer.Take(position);
    mixer.Write(args.mixed, position, mixed.activated * (mixed.inverse_length * mixer.scale));
  }
  ptx::AwaitCopies<0>();
}

// The gradient of the convolution's result.
template <typename T>
__device__ Floats ConvolvedGradient(Mixer<T>& mixer, int position, int sharing) {
  const Mixed mixed = mixer.Take(position);
  Floats d = mixer.queue.Next();
#pragma unroll 1
  for (int head = 1; head < sharing; ++head) d = d + mixer.queue.Next();
  const float along = HeadSum(d, mixed.activated) * mixed.inverse_length * mixed.inverse_length;
  d = (d + mixed.activated * (mixer.part < 2 ? -along : 0)) * (mixed.inverse_length * mixer.scale);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) d[i] *= mixed.sigmoid[i] + mixed.activated[i] * (1 - mixed.sigmoid[i]);
  return d;
}

// A token's gradient is whole only once the tokens that it reaches are done, so the walk goes on past the
// run.
template <typename T>
__global__ void __launch_bounds__(kMixThreads) MixBackwardKernel(const __grid_constant__ DeltaNetArgs args) {
  AwaitEarlierKernels();
  Mixer<T> mixer(args, kDeltaNetChunk);
  const Matrix& d_mixed = mixer.part == 0 ? args.d_queries : mixer.part == 1 ? args.d_keys : args.d_values;
  const int sharing = mixer.part < 2 ? args.value_heads / args.key_heads : 1;
  mixer.queue.Open(mixer.SourceIn(args.x, mixer.col),
                   mixer.present ? min(mixer.end + kTaps - 1, args.length) - mixer.first : 0,
                   mixer.SourceIn(d_mixed, mixer.head * sharing * mixer.size + mixer.element), sharing,
                   mixer.size);
  Floats d_filters[kTaps];
  Floats d_inputs[kTaps];
#pragma unroll 4
  for (int position = mixer.first; position < mixer.end + kTaps - 1; ++position) {
#pragma unroll
    for (int delay = kTaps - 1; delay > 0; --delay) d_inputs[delay] = d_inputs[delay - 1];
    d_inputs[0] = {};
    if (position < args.length) {
      const Floats d = ConvolvedGradient(mixer, position, sharing);
      const int earlier = args.Earlier(mixer.sequence, position);
#pragma unroll
      for (int delay = 0; delay < kTaps; ++delay) {
        if (delay <= earlier) AddProduct(d_inputs[delay], d, mixer.filters[delay]);
        if (position < mixer.end) AddProduct(d_filters[delay], d, mixer.inputs[delay]);
      }
    }
    if (const int done = position - (kTaps - 1); done >= mixer.first)
      mixer.Write(args.d_x, done, d_inputs[kTaps - 1]);
  }
  ptx::AwaitCopies<0>();
  if (!mixer.present) return;
  const int taps = static_cast<int>(args.filters.cols);
#pragma unroll
  for (int delay = 0; delay < kTaps; ++delay) {
    if (delay >= taps) continue;
    float* const row = args.partial_d_filters + (int64_t{blockIdx.x} * taps + taps - 1 - delay) * args.x.cols;
    Store<true>(row + mixer.col, kChunk, d_filters[delay]);
  }
}

// A weight has a row of `cols` for each channel of all members, and the partial sums have only this member's,
// transposed.
struct WeightSum {
  const float* partials;
  float* out;
  Parts parts;
  int cols;
};

constexpr int kSumRows = 16;

__global__ void SumWeightKernel(const __grid_constant__ DeltaNetArgs args, WeightSum weight) {
  AwaitEarlierKernels();
  const Parts& parts = weight.parts;
  const int channels = parts.Start(2) + parts.Width(2);
  const int channel = static_cast<int>(blockIdx.x * kWarp + threadIdx.x);
  const int part = channel < args.members * parts.Start(1)   ? 0
                   : channel < args.members * parts.Start(2) ? 1
                                                             : 2;
  const int in_part = channel - args.members * parts.Start(part) - args.member * parts.Width(part);
  float sum = 0;
  if (in_part >= 0 && in_part < parts.Width(part)) {
    for (int64_t chunk = threadIdx.y; chunk < args.Chunks(); chunk += kSumRows)
      sum += weight.partials[(chunk * weight.cols + blockIdx.y) * channels + parts.Start(part) + in_part];
  }
  sum = SumDownBlock<kSumRows>(sum);
  if (threadIdx.y != 0 || channel >= args.members * channels) return;
  float& out = weight.out[channel * weight.cols + blockIdx.y];
  out = args.accumulate ? out + sum : sum;
}

}  // namespace

void Mix(const DeltaNetArgs& args, cudaStream_t stream) {
  WithHalfType(args.x.type,
               [&]<typename T>() { Run(MixKernel<T>, MixGrid(args, kForwardRun), stream, args); });
}

void MixBackward(const DeltaNetArgs& args, cudaStream_t stream) {
  WithHalfType(args.x.type,
               [&]<typename T>() { Run(MixBackwardKernel<T>, MixGrid(args, kDeltaNetChunk), stream, args); });
}

void SumWeightGradients(const DeltaNetArgs& args, cudaStream_t stream) {
  const Parts heads = {{0, 0, args.value_heads}};
  for (const WeightSum& weight : {WeightSum{args.partial_d_filters, args.d_filters, ChannelsOf(args),
                                            static_cast<int>(args.filters.cols)},
                                  WeightSum{args.partial_d_a_log, args.d_a_log, heads, 1},
                                  WeightSum{args.partial_d_dt_bias, args.d_dt_bias, heads, 1}}) {
    const int channels = args.members * (weight.parts.Start(2) + weight.parts.Width(2));
    Run(SumWeightKernel, {dim3(CeilDiv(channels, kWarp), weight.cols), dim3(kWarp, kSumRows)}, stream, args,
        weight);
  }
}

}  // namespace mplan::gpu
