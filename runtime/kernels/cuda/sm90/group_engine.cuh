// Hopper's Engine for tile.cuh, in which a group of four warps multiplies in the background.
#pragma once

#include <cute/arch/mma_sm90.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "runtime/kernels/cuda/tile.cuh"

namespace mplan::gpu {

struct GroupEngine {
  static constexpr int kSharedBytes = 227 * 1024;
  static constexpr bool kIsAsynchronous = true;

  template <typename T, int kCols, int kDepth>
  __device__ static void Dot(Sums<kCols>& sums, const Operand<T, kDepth>& a, const Tile<T, kCols, kDepth>& b,
                             bool adds) {
    FromRegisters<Major::K>(sums, a, b, adds);
  }

  template <typename T, int kRows, int kCols, int kDepth>
  __device__ static void Dot(Sums<kCols>& sums, const Tile<T, kRows, kDepth>& a,
                             const Tile<T, kCols, kDepth>& b, bool adds) {
    using Instruction =
        decltype(cute::SM90::GMMA::ss_op_selector<Element<T>, Element<T>, float, Shape<kCols>>());
    // Through a shuffle, which tells the compiler that a warp's threads agree on it.
    const int row = kRows > kGroupRows ? FromLane(threadIdx.x / kGroupThreads, 0) * kGroupRows : 0;
    Start<kDepth>(sums, adds, [&](int k, auto&&... rest) {
      Instruction::fma(Describe<Major::K>(a, row, k), Describe<Major::K>(b, 0, k), rest...);
    });
  }

  template <typename T, int kCols, int kDepth>
  __device__ static void Times(Sums<kCols>& sums, const Operand<T, kDepth>& a,
                               const Tile<T, kDepth, kCols>& b, bool adds) {
    FromRegisters<Major::MN>(sums, a, b, adds);
  }

  template <int kLeft>
  __device__ static void Await(auto&... sums) {
    cute::warpgroup_wait<kLeft>();
    (Pin(sums), ...);
  }

  __device__ static void Publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

 private:
  using Major = cute::SM90::GMMA::Major;
  using ScaleOut = cute::SM90::GMMA::ScaleOut;
  template <typename T>
  using Element = std::conditional_t<std::is_same_v<T, __half>, cute::half_t, cute::bfloat16_t>;
  template <int kCols>
  using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::_16>;

  // Keeps the compiler from moving a use of the sums across this point.
  template <int kCols>
  __device__ static void Pin(Sums<kCols>& sums) {
    sums.Each([](float& sum, int) { cute::warpgroup_fence_operand(sum); });
  }

  // One instruction's part of a tile, in units of 16 bytes. Major::K says that its rows run along the sum.
  template <Major kMajor, typename T, int kRows, int kCols>
  __device__ static uint64_t Describe(const Tile<T, kRows, kCols>& tile, int row, int col) {
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ = static_cast<uint8_t>(cute::SM90::GMMA::LayoutType::B128);
    descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : kRows * kPanelCols / kChunk;
    descriptor.bitfield.stride_byte_offset_ = 8 * kPanelCols / kChunk;
    const int element = col / kPanelCols * kRows * kPanelCols + row * kPanelCols + col % kPanelCols;
    descriptor.reg32_[0] += (ptx::SharedAddress(&tile) & 0x3FFFF) / 16 + element / kChunk;
    return descriptor;
  }

  template <Major kMajor, typename T, int kCols, int kDepth>
  __device__ static void FromRegisters(Sums<kCols>& sums, const Operand<T, kDepth>& a, const auto& b,
                                       bool adds) {
    using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element<T>, Element<T>, float, Shape<kCols>,
                                                                  Major::K, kMajor>());
    Operand<T, kDepth> ready = a;
#pragma unroll
    for (uint32_t& word : ready.words) cute::warpgroup_fence_operand(word);
    Start<kDepth>(sums, adds, [&](int k, auto&&... rest) {
      const uint32_t* words = ready.words + k / 4;
      Instruction::fma(words[0], words[1], words[2], words[3],
                       kMajor == Major::K ? Describe<kMajor>(b, 0, k) : Describe<kMajor>(b, k, 0), rest...);
    });
  }

  // Calls step(k, each of the sums, whether to add to them) for each 16 of the depth.
  template <int kDepth, int kCols>
  __device__ static void Start(Sums<kCols>& sums, bool adds, const auto& step) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
        step(k, sums.values[kIndices]..., adds || k > 0 ? ScaleOut::One : ScaleOut::Zero);
      }(std::make_index_sequence<Sums<kCols>::kCount>());
    }
    cute::warpgroup_commit_batch();
  }
};

}  // namespace mplan::gpu
