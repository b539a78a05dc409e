#include "runtime/kernels/checksum.h"
#include "runtime/kernels/cuda/chunk.cuh"
#include "runtime/kernels/cuda/warp.cuh"
#include "runtime/kernels/split_master.h"
#include "runtime/kernels/update/kernels.h"
#include "schema/checksum_columns.h"

namespace mplan::gpu {
namespace {

// A warp takes a row.
template <typename Kept, typename Rounded>
__global__ void ClipHeadsKernel(ClipHeadsArgs args) {
  AwaitEarlierKernels();
  const int64_t row = args.rows.FirstRow() + WarpIndex();
  if (row >= args.rows.EndRow() || args.state->skipped != 0) return;
  const float factor = args.rows.Factor(args.largest_scores, row);
  if (factor == 1) return;
  int16_t* const remainders = args.master.remainders;
  unsigned long long change = 0;
  for (int64_t i = args.rows.StartOf(row) + Lane(); i < args.rows.StartOf(row + 1); i += kWarp) {
    Kept& kept = *args.master.values.At<Kept>(0, i);
    const auto master = [&] {
      return Join(static_cast<float>(kept), remainders != nullptr ? remainders[i] : 0);
    };
    change -= ChecksumTerm(master(), i);
    const float clipped = master() * factor;
    kept = static_cast<Kept>(remainders != nullptr ? Split(clipped).weight : clipped);
    if (remainders != nullptr) remainders[i] = Split(clipped).remainder;
    change += ChecksumTerm(master(), i);
    if (args.weights) *args.weights.At<Rounded>(0, i) = static_cast<Rounded>(master());
  }
  change = WarpSum(change);
  if (args.checksums != nullptr && Lane() == 0)
    atomicAdd(reinterpret_cast<unsigned long long*>(args.checksums) + ChecksumColumns::kWritten, change);
}

}  // namespace

void Launch(const ClipHeadsArgs& args, cudaStream_t stream) {
  const int64_t rows = args.rows.EndRow() - args.rows.FirstRow();
  if (rows == 0) return;
  WithType(args.weights.type, [&]<typename T>() {
    Run(args.master.values.type == Type::kF32 ? ClipHeadsKernel<float, T> : ClipHeadsKernel<__nv_bfloat16, T>,
        WarpGrid(rows), stream, args);
  });
}

}  // namespace mplan::gpu
