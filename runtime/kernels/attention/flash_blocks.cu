// What flash attention prepares: who sees whom, the order of its blocks, and the backward pass's row terms.
#include "runtime/kernels/attention/flash.h"
#include "runtime/kernels/attention/head_lanes.cuh"
#include "runtime/kernels/cuda/tile.cuh"
#include "schema/kernel_limits.h"

namespace mplan::gpu {
namespace {

static_assert(sizeof(Span) == kFlashSpanBytes && kGroupRows == kFlashRows);

__device__ Seen KeysOf(const FlashArgs& args, int64_t sequence, int query) {
  const int position = query < args.piece_length ? args.piece_starts[0] + query
                                                 : args.piece_starts[1] + query - args.piece_length;
  int earlier = args.window > 0 ? min(position, args.window - 1) : position;
  if (args.document_positions != nullptr)
    earlier = min(earlier, args.document_positions[sequence * args.queries.rows + query]);
  return {position - earlier, position + 1};
}

// The first of `count` that passes a test which all later ones pass too.
__device__ int FirstThat(int count, const auto& passes) {
  int low = 0;
  while (low < count) {
    const int middle = (low + count) / 2;
    if (passes(middle)) {
      count = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

__global__ void SeenKernel(FlashArgs args, bool of_keys) {
  AwaitEarlierKernels();
  const FlashSide side = of_keys ? args.keys : args.queries;
  const int64_t sequence = FlatIndex() / side.rows;
  const int row = static_cast<int>(FlatIndex() % side.rows);
  if (sequence >= args.batch) return;
  const auto keys_of = [&](int query) { return KeysOf(args, sequence, query); };
  side.seen[FlatIndex()] =
      of_keys ? Seen{FirstThat(args.queries.rows, [&](int query) { return keys_of(query).end > row; }),
                     FirstThat(args.queries.rows, [&](int query) { return keys_of(query).first > row; })}
              : keys_of(row);
}

// Only the order of the last blocks matters much, so very many are sorted in runs.
constexpr int kSortedTogether = 1024;

// A warp finds its block's place in the order by counting those that come before it.
__global__ void SpansKernel(FlashSide side, int blocks, int block_rows) {
  AwaitEarlierKernels();
  const int own = static_cast<int>(WarpIndex());
  if (own >= blocks) return;
  const int in_sequence = static_cast<int>(CeilDiv(side.rows, block_rows));
  const auto span_of = [&](int block) {
    const int sequence = block / in_sequence;
    const int first_row = block % in_sequence * block_rows;
    const Seen* seen = side.seen + int64_t{sequence} * side.rows;
    const Seen top = seen[first_row];
    const Seen bottom = seen[min(first_row + block_rows, side.rows) - 1];
    return Span{sequence, first_row, {top.first, bottom.end}, {bottom.first, top.end}};
  };
  const auto work_of = [](const Span& span) { return span.by_any.end - span.by_any.first; };
  const Span span = span_of(own);
  const int end = blocks - (blocks - 1 - own) / kSortedTogether * kSortedTogether;
  const int first = max(end - kSortedTogether, 0);
  int before = 0;
  for (int block = first + Lane(); block < end; block += kWarp) {
    const int more = work_of(span_of(block)) - work_of(span);
    before += more > 0 || (more == 0 && block < own) ? 1 : 0;
  }
  before = WarpSum(before);
  if (Lane() == 0) side.spans[first + before] = span;
}

template <typename T>
__global__ void RowTermsKernel(FlashArgs args) {
  AwaitEarlierKernels();
  const int64_t row = FlatIndex() / kHeadLanes / args.heads;
  const int64_t head = FlatIndex() / kHeadLanes % args.heads;
  const int64_t length = args.queries.rows;
  const bool present = row < args.batch * length;
  const auto head_of = [&](const HeadRows& rows) {
    return static_cast<const T*>(rows.data) + row * rows.stride + head * args.v_size;
  };
  const float sum = HeadProduct(head_of(args.out), head_of(args.d_out), present ? args.v_size : 0);
  if (!present || Lane() % kHeadLanes != 0) return;
  const int64_t index = (row / length * args.heads + head) * length + row % length;
  args.row_terms[index] = {args.stats[index] * kLog2E, sum};
}

}  // namespace

void PlanBlocks(const FlashArgs& args, bool of_keys, int block_rows, cudaStream_t stream) {
  const FlashSide& side = of_keys ? args.keys : args.queries;
  const int blocks = args.batch * static_cast<int>(CeilDiv(side.rows, block_rows));
  Run(SeenKernel, FlatGrid(int64_t{args.batch} * side.rows), stream, args, of_keys);
  Run(SpansKernel, WarpGrid(blocks), stream, side, blocks, block_rows);
}

void FindRowTerms(const FlashArgs& args, cudaStream_t stream) {
  WithHalfType(args.type, [&]<typename T>() {
    Run(RowTermsKernel<T>, FlatGrid(int64_t{args.batch} * args.queries.rows * args.heads * kHeadLanes),
        stream, args);
  });
}

}  // namespace mplan::gpu
