// What the fast GPU kernels take at most. The kernels are built to these limits, and kernel_support.h tells
// both programs which ops exceed them. CUDA sources include this file, so it must not need Protobuf.
#pragma once

#include <cstdint>

namespace mplan::gpu {

// What the libraries and the widest loads ask of an operand's address, in bytes.
inline constexpr int kOperandAlignment = 16;

// The norms hold a row in one block's registers.
inline constexpr int64_t kMaxNormCols = 16384;

// The QK norm holds a head in one warp's registers.
inline constexpr int kMaxNormedHeadSize = 256;

// With RoPE, each half of the columns that turn is whole chunks of eight.
inline constexpr int kFusedRopeMultiple = 16;

// The router gives each of a token's choices a lane of a warp.
inline constexpr int kMaxTopK = 32;

// The router gives each group of experts a lane too.
inline constexpr int kMaxRouterGroups = 32;

// SortByExpert and ExcessLoad keep the experts' counts in shared memory.
inline constexpr int kMaxSortedExperts = 4096;

// SumRouter gives each token of a group a warp of one block.
inline constexpr int kMaxSummedTokens = 32;

// Flash attention holds a head's results in registers.
inline constexpr int kMaxAttentionHead = 256;

// Its blocks take at least so many rows, and each is described by so many bytes.
inline constexpr int kFlashRows = 64;
inline constexpr int kFlashSpanBytes = 32;

// Gated DeltaNet takes so many tokens at a time. Its backward pass keeps the state at the start of each
// chunk.
inline constexpr int kDeltaNetChunk = 64;

// A block takes so many of a head's value columns through the chunks.
inline constexpr int kDeltaNetSlice = 64;

// What it keeps of one head's gates in a chunk.
inline constexpr int kDeltaNetDecayBytes = 5 * 4 * kDeltaNetChunk;

// Gated DeltaNet holds a head's state in registers, and pads smaller heads to this size.
inline constexpr int kMaxDeltaNetHead = 128;

// Its convolution holds a token's earlier inputs in registers.
inline constexpr int kMaxDeltaNetTaps = 4;

// Of each of q, k and v, when FP8 attention looks for their largest magnitudes.
inline constexpr int kAttentionAmaxPartials = 256;

}  // namespace mplan::gpu
