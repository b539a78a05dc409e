// A thread works on chunks of eight neighbouring columns. Where every operand allows it (`kWide`)
// a chunk moves in 16-byte accesses. Otherwise it moves element by element, and columns beyond the
// row's end read as zero. The arithmetic is the same, so alignment never changes a result.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "runtime/kernels/cuda/launch.cuh"
#include "runtime/kernels/cuda/matrix.h"

namespace mplan::gpu {

inline constexpr int kChunk = 8;

MPLAN_PORTABLE int64_t ChunksIn(int64_t cols) { return (cols + kChunk - 1) / kChunk; }

struct Floats {
  float values[kChunk] = {};

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// A chunk as it is stored, which takes half the registers for the 16-bit types.
template <typename T>
struct Chunk {
  uint4 parts[sizeof(T) * kChunk / sizeof(uint4)] = {};
};

template <typename T>
__device__ Floats Unpack(const Chunk<T>& chunk) {
  uint32_t words[sizeof(chunk) / 4];
  memcpy(words, chunk.parts, sizeof(words));
  Floats out;
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      out[i] = __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      out[i] = __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xFFFF0000);
    } else {
      out[i] = __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
    }
  }
  return out;
}

template <typename T>
__device__ Chunk<T> Pack(const Floats& in) {
  uint32_t words[sizeof(Chunk<T>) / 4];
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(words) / 4); ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = __float_as_uint(in[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      const __nv_bfloat162 pair = __floats2bfloat162_rn(in[2 * i], in[2 * i + 1]);
      memcpy(&words[i], &pair, 4);
    } else {
      const __half2 pair = __floats2half2_rn(in[2 * i], in[2 * i + 1]);
      memcpy(&words[i], &pair, 4);
    }
  }
  Chunk<T> chunk;
  memcpy(chunk.parts, words, sizeof(words));
  return chunk;
}

// `left` is how many columns remain from `from` on.
template <bool kWide, typename T>
__device__ Chunk<T> Load(const T* from, int64_t left) {
  if constexpr (kWide) {
    return *reinterpret_cast<const Chunk<T>*>(from);
  } else {
    Floats values;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) values[i] = i < left ? static_cast<float>(from[i]) : 0.0F;
    return Pack<T>(values);
  }
}

// nvcc splits a plain assignment into 4-byte stores.
template <typename T>
__device__ void StoreChunk(T* to, const Chunk<T>& chunk) {
  auto* target = reinterpret_cast<uint4*>(to);
#pragma unroll
  for (const uint4& part : chunk.parts) __stwb(target++, part);
}

template <bool kWide, typename T>
__device__ void Store(T* to, int64_t left, const Floats& values) {
  if constexpr (kWide) {
    StoreChunk(to, Pack<T>(values));
  } else {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (i < left) to[i] = static_cast<T>(values[i]);
    }
  }
}

// An absent matrix reads as zero.
template <typename T, bool kWide>
__device__ Chunk<T> Load(const Matrix& matrix, int64_t row, int64_t col) {
  return matrix ? Load<kWide>(matrix.At<T>(row, col), matrix.cols - col) : Chunk<T>{};
}

template <typename T, bool kWide>
__device__ void Store(const Matrix& matrix, int64_t row, int64_t col, const Floats& values) {
  Store<kWide>(matrix.At<T>(row, col), matrix.cols - col, values);
}

__device__ inline Floats operator+(Floats a, const Floats& b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] += b[i];
  return a;
}

__device__ inline Floats operator+(Floats a, float b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] += b;
  return a;
}

__device__ inline Floats operator*(Floats a, float b) {
#pragma unroll
  for (int i = 0; i < kChunk; ++i) a[i] *= b;
  return a;
}

// The chunk of this thread in a ChunkGrid. The last block has threads beyond the last row.
struct Place {
  int64_t row;
  int64_t col;
};

inline Grid ChunkGrid(int64_t rows, int64_t cols) { return FlatGrid(rows * ChunksIn(cols)); }

__device__ inline Place PlaceInChunkGrid(int64_t cols, uint64_t index = FlatIndex()) {
  const uint64_t across = ChunksIn(cols);
  const uint64_t row = index / across;
  return {static_cast<int64_t>(row), static_cast<int64_t>(index - row * across) * kChunk};
}

inline bool Aligned(const void* address, int bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

inline bool AllWide(std::initializer_list<Matrix> matrices) {
  for (const Matrix& matrix : matrices) {
    if (!Aligned(matrix.data, sizeof(uint4)) || matrix.cols % kChunk != 0) return false;
  }
  return true;
}

// Calls body<T>().
void WithType(Type type, const auto& body) {
  switch (type) {
    case Type::kF32: return body.template operator()<float>();
    case Type::kBf16: return body.template operator()<__nv_bfloat16>();
    case Type::kF16: return body.template operator()<__half>();
  }
}

// Calls body<T, kWide>().
void WithLayout(Type type, bool wide, const auto& body) {
  WithType(type, [&]<typename T>() {
    if (wide) {
      body.template operator()<T, true>();
    } else {
      body.template operator()<T, false>();
    }
  });
}

}  // namespace mplan::gpu
