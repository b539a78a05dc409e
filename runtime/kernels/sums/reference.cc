#include <array>

#include "runtime/kernels/checksum.h"
#include "runtime/kernels/reference/arena.h"

namespace mplan::reference {

// In pieces, since a bucket may be the whole model.
uint64_t ChecksumOf(const at::Tensor& x, at::ScalarType type) {
  constexpr int64_t kPieceColumns = int64_t{1} << 16;
  uint64_t sum = 0;
  for (int64_t first = 0; first < x.size(1); first += kPieceColumns) {
    const at::Tensor piece =
        x.slice(1, first, first + kPieceColumns).to(type).to(at::kFloat).cpu().contiguous();
    const bool has_remainders = x.scalar_type() == at::kShort;
    const auto* value = piece.data_ptr<float>();
    const int64_t end = first + piece.size(1);
    for (int64_t row = 0; row < piece.size(0); ++row) {
      for (int64_t column = first; column < end; ++column, ++value)
        sum += has_remainders ? RemainderTerm(static_cast<int16_t>(*value), column)
                              : ChecksumTerm(*value, column);
    }
  }
  return sum;
}

void Run(const pb::Checksum& op, const Arena& arena) {
  arena.AddChecksums(op.out(), 0, std::array<uint64_t, 2>{ChecksumOf(arena[op.x()]), 1});
}

void Run(const pb::ColumnSum& op, const Arena& arena) {
  arena.Sum(op.out(), arena.Float(op.x()).sum(0) * op.weight());
}

void Run(const pb::SumSquares& op, const Arena& arena) {
  arena.Sum(op.out(), arena.Float(op.x()).square().sum() * op.weight());
}

}  // namespace mplan::reference
