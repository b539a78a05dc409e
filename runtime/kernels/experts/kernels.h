// Moving rows between the order of the tokens and that of the experts. grouped.h has the experts' GEMMs.
#pragma once

#include <functional>

#include "runtime/kernels/cuda/matrix.h"
#include "runtime/kernels/experts/row_groups.h"
#include "runtime/kernels/fp8/kernels.h"

namespace mplan::gpu {

struct PermuteArgs {
  Matrix x, out;
  const int32_t* rows;
  int top_k;
};
void Launch(const PermuteArgs& args, cudaStream_t stream);

// The same from FP8 tokens to bf16 rows.
struct WideningPermuteArgs {
  Fp8Matrix x;
  bool blockwise;
  Matrix out;
  const int32_t* rows;
  int top_k;
};
void Launch(const WideningPermuteArgs& args, cudaStream_t stream);

struct ListTokensArgs {
  const int32_t* rows;
  int64_t pairs;
  int top_k;
  int32_t* out;
};
void Launch(const ListTokensArgs& args, cudaStream_t stream);

// For each row that is in use, adds up its value in each of the parts, which have `rows` values each.
struct AddRowPartsArgs {
  const float* parts;
  int count;
  int64_t rows;
  RowGroups groups;
  float* out;
};
void Launch(const AddRowPartsArgs& args, cudaStream_t stream);

// The experts' outputs, in one part or several.
struct ExpertOutputs {
  Matrix y;
  const int32_t* rows;
  const float* weights;
  int top_k;
  int64_t pairs;
};

struct UnpermuteArgs {
  ExpertOutputs outputs;
  Matrix addend, out;
};
void Launch(const UnpermuteArgs& args, cudaStream_t stream);

struct UnpermuteBackwardArgs {
  ExpertOutputs outputs;
  Matrix d_out, d_y;
  float* d_weights;
  bool keeps_others = false;  // A pair without a row keeps what `d_weights` has.
  bool is_sorted = false;     // `d_out` has the rows of `d_y`, and may be that.
};
void Launch(const UnpermuteBackwardArgs& args, cudaStream_t stream);

// The columns of `all_offsets` that belong to this rank's experts.
struct Arrivals {
  const int32_t* offsets;
  int64_t stride;
  int senders;
  int experts;
};

struct RegroupArgs {
  Matrix x, out;
  Arrivals arrivals;
  bool inverse;
};
void Launch(const RegroupArgs& args, cudaStream_t stream);

struct ExpertOffsetsArgs {
  Arrivals arrivals;
  int32_t* out;
};
void Launch(const ExpertOffsetsArgs& args, cudaStream_t stream);

// Each pair's sorted row, or -1, and where each expert's rows start.
struct Sorting {
  int32_t* rows = nullptr;
  int32_t* offsets = nullptr;
};

struct PlaceArrivalsArgs {
  Arrivals arrivals;
  const int32_t* all_rows;
  int64_t pairs;  // Of all senders.
  int32_t chunk_rows;
  Sorting first, later;
};
void Launch(const PlaceArrivalsArgs& args, cudaStream_t stream);

// Runs `turn` once for each chunk of rows that `all` has, with that chunk's numbers in `chunk`. In a graph
// that is a loop on the device. Otherwise it is `most_turns` turns, of which the last have no rows.
struct TurnsArgs {
  Sorting all, chunk;
  int64_t pairs;
  int groups;
  int32_t chunk_rows;
  int32_t* counter;
};
void LaunchTurns(const TurnsArgs& args, int64_t most_turns, const std::function<void(cudaStream_t)>& turn,
                 cudaStream_t stream);

}  // namespace mplan::gpu
