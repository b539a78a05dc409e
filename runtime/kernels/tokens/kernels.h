// From a batch to tokens, and from token ids to vectors and back.
#pragma once

#include "runtime/kernels/cuda/matrix.h"

namespace mplan::gpu {

struct SplitBatchArgs {
  const int32_t* samples;
  const int64_t* sample_ids;
  int32_t* tokens;
  int32_t* labels;
  int32_t* positions;
  int64_t* global_positions;
  int64_t rows;
  int64_t seq_length;
  int member;
  int members;
};
void Launch(const SplitBatchArgs& args, cudaStream_t stream);

struct FindDocumentsArgs {
  const int32_t* samples;
  int32_t* positions;
  float* ends;
  int64_t batch;
  int seq_length;
  int32_t end_token;
  int member;
  int members;
};
void Launch(const FindDocumentsArgs& args, cudaStream_t stream);

struct ShiftBatchArgs {
  const int32_t* samples;
  int32_t* tokens;
  int32_t* labels;
  float* ignored;
  int64_t rows;
  int64_t seq_length;
  int member;
  int members;
  int distance;
  int32_t end_token;
  bool within_documents;
  bool masks_ends;
};
void Launch(const ShiftBatchArgs& args, cudaStream_t stream);

struct EmbedArgs {
  const int32_t* ids;
  Matrix table, addend, out;
  int64_t first_id;
  float scale;
};
void Launch(const EmbedArgs& args, cudaStream_t stream);

struct EmbedBackwardArgs {
  const int32_t* ids;
  Matrix d_out, d_table;
  std::byte* workspace;
  int64_t workspace_bytes;
  int64_t first_id;
  int64_t pad_token;  // Its rows of `d_out` are left out. -1: none.
  bool accumulate;
  float scale;
};
void Launch(const EmbedBackwardArgs& args, cudaStream_t stream);

}  // namespace mplan::gpu
