// Small 16-bit matrices for kernels that chain several products: in shared memory as a Tile, and in registers
// as Sums or an Operand. In registers, warp w of a block holds rows 16 w to 16 w + 15. Four warps make a
// group.
//
// An Engine multiplies them, and a kernel takes one as a template parameter. Its products only start:
//   Dot(sums, a, b, adds): a, from registers or a tile, times b transposed;
//   Times(sums, a, b, adds): a, from registers, times b;
//   Await<n>(sums...): waits for all products but the last n, after which these sums may be touched;
//   Publish(): what this thread wrote or copied to a tile may be multiplied after the next barrier.
#pragma once

#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/ptx.cuh"
#include "runtime/kernels/cuda/warp.cuh"

namespace mplan::gpu {

inline constexpr int kGroupThreads = 4 * kWarp;
inline constexpr int kGroupRows = 64;
inline constexpr int kPanelCols = 64;
inline constexpr float kLog2E = 1.44269504F;

__device__ inline int WarpRow() { return static_cast<int>(threadIdx.x / kWarp) * 16; }

// A thread has two rows, and two neighbours out of every eight columns. These place its value number i.
__device__ constexpr int HalfOf(int i) { return i / 2 % 2; }
__device__ inline int RowOfHalf(int half) { return WarpRow() + Lane() / 4 + 8 * half; }
__device__ inline int RowOf(int i) { return RowOfHalf(HalfOf(i)); }
__device__ inline int ColOf(int i) { return i / 4 * 8 + Lane() % 4 * 2 + i % 2; }

// Over the four threads that share a row.
__device__ inline float RowSum(float value) {
  value += Exchange(value, 1);
  return value + Exchange(value, 2);
}
__device__ inline float RowMax(float value) {
  value = fmaxf(value, Exchange(value, 1));
  return fmaxf(value, Exchange(value, 2));
}

template <int kCols>
struct Sums {
  static constexpr int kCount = kCols / 2;
  float values[kCount];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }

  // Calls body(value, i) for each.
  __device__ void Each(const auto& body) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) body(values[i], i);
  }
};

// Laid out as Sums are, with two values in a word.
template <typename T, int kCols>
struct Operand {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  static constexpr int kWords = kCols / 4;
  uint32_t words[kWords];

  __device__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
    } else {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    }
  }

  // Rounds value_of(i) for each i.
  __device__ static Operand Of(const auto& value_of) {
    Operand operand;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      Pair pair;
      if constexpr (std::is_same_v<T, __half>) {
        pair = __floats2half2_rn(value_of(2 * word), value_of(2 * word + 1));
      } else {
        pair = __floats2bfloat162_rn(value_of(2 * word), value_of(2 * word + 1));
      }
      memcpy(&operand.words[word], &pair, sizeof pair);
    }
    return operand;
  }
};

template <typename T, int kCols>
__device__ Operand<T, kCols> Rounded(const Sums<kCols>& sums) {
  return Operand<T, kCols>::Of([&](int i) { return sums[i]; });
}

// Some rows in global memory, each aligned to 16 bytes and with a multiple of 8 columns.
template <typename T>
struct Region {
  T* data;
  int64_t stride;
  int rows;
  int cols;
};

// Panels of 64 columns, one after another. Within a row of a panel, the chunks of 16 bytes are permuted by
// the row's number, which spreads a column over all banks. That is Hopper's 128-byte swizzle.
template <typename T, int kRows, int kCols>
struct alignas(1024) Tile {
  static_assert(kRows % 16 == 0 && kCols % kPanelCols == 0);
  static constexpr int kPanelElements = kRows * kPanelCols;
  T elements[kRows * kCols];

  __device__ static int Index(int row, int col) {
    return col / kPanelCols * kPanelElements + row * kPanelCols + ((col % kPanelCols) ^ (row % 8 * kChunk));
  }
  __device__ T* At(int row, int col) { return elements + Index(row, col); }
  __device__ const T* At(int row, int col) const { return elements + Index(row, col); }

  // Starts this thread's share of the copy. What `from` lacks becomes zero.
  template <int kThreads>
  __device__ void StartLoad(const Region<T>& from) {
    ForOwnChunks<kThreads>(from,
                           [](T* own, T* other, bool present) { ptx::StartCopy<16>(own, other, present); });
  }

  // A thread stores the chunks that it loads, so no barrier need come between the two.
  template <int kThreads>
  __device__ void Store(const Region<T>& to) {
    ForOwnChunks<kThreads>(to, [](T* own, T* other, bool present) {
      if (present) StoreChunk(other, Load<true>(own, kChunk));
    });
  }

  // Where this lane points for a square of 16 x 16, so that its quarters come down first, or across first.
  __device__ const T* Down(int row, int col) const { return At(row + Lane() % 16, col + Lane() / 16 * 8); }
  __device__ const T* Across(int row, int col) const {
    return At(row + Lane() % 8 + Lane() / 16 * 8, col + Lane() / 8 % 2 * 8);
  }

  // The warp's rows.
  __device__ Operand<T, kCols> Read() const {
    Operand<T, kCols> operand;
#pragma unroll
    for (int col = 0; col < kCols; col += 16)
      ptx::LoadMatrices<false>(operand.words + col / 4, Down(WarpRow(), col));
    return operand;
  }

  // The warp's rows of the transpose.
  __device__ Operand<T, kRows> ReadTransposed() const {
    Operand<T, kRows> operand;
#pragma unroll
    for (int row = 0; row < kRows; row += 16)
      ptx::LoadMatrices<true>(operand.words + row / 4, Across(row, WarpRow()));
    return operand;
  }

  template <int kWritten>
  __device__ void Write(const Operand<T, kWritten>& operand) {
    static_assert(kWritten <= kCols);
#pragma unroll
    for (int word = 0; word < operand.kWords; ++word)
      *reinterpret_cast<uint32_t*>(At(RowOf(2 * word), ColOf(2 * word))) = operand.words[word];
  }

  // It may replace what the warp has read with ReadTransposed.
  __device__ void WriteTransposed(const Operand<T, kRows>& operand) {
    __syncwarp();
#pragma unroll
    for (int word = 0; word < operand.kWords; ++word) {
      T* const pair = At(word / 2 * 8 + Lane() / 4, WarpRow() + word % 2 * 8 + Lane() % 4 * 2);
      *reinterpret_cast<uint32_t*>(pair) = ptx::TransposeMatrix(operand.words[word]);
    }
  }

 private:
  template <int kThreads>
  __device__ void ForOwnChunks(const Region<T>& region, const auto& body) {
    constexpr int kRowsAtOnce = kThreads / (kPanelCols / kChunk);
    static_assert(kRows % kRowsAtOnce == 0);
    const int row = static_cast<int>(threadIdx.x % kThreads / (kPanelCols / kChunk));
    const int col = static_cast<int>(threadIdx.x % (kPanelCols / kChunk)) * kChunk;
    T* const own = At(row, col);
    T* other = region.data + row * region.stride + col;
#pragma unroll
    for (int down = 0; down < kRows; down += kRowsAtOnce) {
#pragma unroll
      for (int across = 0; across < kCols; across += kPanelCols) {
        body(own + down * kPanelCols + across * kRows, other + across,
             row + down < region.rows && col + across < region.cols);
      }
      other += kRowsAtOnce * region.stride;
    }
  }
};

// The block's shared memory, as a struct of tiles and whatever else it needs.
template <typename Layout>
__device__ Layout& SharedAs() {
  return *reinterpret_cast<Layout*>(ptx::SharedMemory());
}

// Waits for all copies of a block whose every thread calls it.
template <typename Engine>
__device__ void AwaitTiles() {
  ptx::GroupCopies();
  ptx::AwaitCopies<0>();
  Engine::Publish();
  __syncthreads();
}

// The Engine of Ampere and all later GPUs, in which each warp works alone and at once.
struct WarpEngine {
  // Ada and the consumer GPUs give a block no more.
  static constexpr int kSharedBytes = 99 * 1024;
  static constexpr bool kIsAsynchronous = false;

  template <typename T, int kCols, int kDepth>
  __device__ static void Dot(Sums<kCols>& sums, const Operand<T, kDepth>& a, const Tile<T, kCols, kDepth>& b,
                             bool adds) {
    if (!adds) sums = {};
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) DotStep(sums, a.words + k / 4, b, k);
  }

  template <typename T, int kRows, int kCols, int kDepth>
  __device__ static void Dot(Sums<kCols>& sums, const Tile<T, kRows, kDepth>& a,
                             const Tile<T, kCols, kDepth>& b, bool adds) {
    if (!adds) sums = {};
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      uint32_t words[4];
      ptx::LoadMatrices<false>(words, a.Down(WarpRow(), k));
      DotStep(sums, words, b, k);
    }
  }

  template <typename T, int kCols, int kDepth>
  __device__ static void Times(Sums<kCols>& sums, const Operand<T, kDepth>& a,
                               const Tile<T, kDepth, kCols>& b, bool adds) {
    if (!adds) sums = {};
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
      for (int col = 0; col < kCols; col += 16)
        Step<T, true>(sums.values + col / 2, a.words + k / 4, b.Down(k, col));
    }
  }

  template <int kLeft>
  __device__ static void Await(auto&... /*sums*/) {}
  __device__ static void Publish() {}

 private:
  template <typename T, bool kTransposed>
  __device__ static void Step(float* sums, const uint32_t* a, const T* b) {
    uint32_t words[4];
    ptx::LoadMatrices<kTransposed>(words, b);
    ptx::MultiplyAdd<T>(sums, a, words);
    ptx::MultiplyAdd<T>(sums + 4, a, words + 2);
  }

  template <typename T, int kCols, int kDepth>
  __device__ static void DotStep(Sums<kCols>& sums, const uint32_t* a, const Tile<T, kCols, kDepth>& b,
                                 int k) {
#pragma unroll
    for (int col = 0; col < kCols; col += 16) Step<T, false>(sums.values + col / 2, a, b.Across(col, k));
  }
};

// Calls body<T>() for one of the 16-bit types.
void WithHalfType(Type type, const auto& body) {
  if (type == Type::kF16) return body.template operator()<__half>();
  body.template operator()<__nv_bfloat16>();
}

}  // namespace mplan::gpu
