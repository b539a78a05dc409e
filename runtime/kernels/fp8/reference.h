#pragma once

#include <vector>

#include "runtime/kernels/reference/arena.h"
#include "schema/casts.h"

namespace mplan::reference {

// What Quantize does, for it and for the ops that it is fused into. Rows that are not in use may be left out.
void StoreCast(const Cast& cast, const at::Tensor& value, const Arena& arena);

// The fp32 values of elements with these scales, which may be one number. The three have the blocks of
// schema/fp8_blocks.h: of tokens, of one matrix of a weight, and of transposed tokens.
at::Tensor WidenRows(const at::Tensor& elements, const at::Tensor& scales);
at::Tensor WidenSquares(const at::Tensor& elements, const at::Tensor& scales);
at::Tensor WidenTranspose(const at::Tensor& elements, const at::Tensor& scales);

std::vector<int64_t> OnHost(const at::Tensor& integers);

}  // namespace mplan::reference
