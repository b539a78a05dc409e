#include "runtime/kernels/split_master.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "runtime/kernels/checksum.h"

namespace mplan {
namespace {

// Zeros, subnormals, odd and even weights, the ends of a binade and the largest numbers, with either sign.
TEST(SplitMaster, KeepsEveryBitAndRoundsToTheNearest) {
  for (const uint32_t upper : {0x0000, 0x0001, 0x007F, 0x3C7F, 0x3F80, 0x3F81, 0x7F7E, 0x7F7F}) {
    for (const uint32_t sign : {0U, 0x8000U}) {
      for (uint32_t lower = 0; lower <= 0xFFFF; ++lower) {
        const uint32_t bits = (sign | upper) << 16 | lower;
        const auto master = std::bit_cast<float>(bits);
        const auto [weight, remainder] = Split(master);
        ASSERT_EQ(std::bit_cast<uint32_t>(Join(weight, remainder)), bits);
        ASSERT_EQ(std::bit_cast<uint32_t>(weight), ((sign | upper) + (lower < 0x8000 ? 0 : 1)) << 16);
        ASSERT_EQ(ChecksumTerm(weight, lower) + RemainderTerm(remainder, lower), ChecksumTerm(master, lower));
      }
    }
  }
}

TEST(SplitMaster, ANanStaysOne) {
  for (const uint32_t bits : {0x7FFFFFFFU, 0xFFFFFFFFU, 0x7F800001U}) {
    const auto [weight, remainder] = Split(std::bit_cast<float>(bits));
    EXPECT_TRUE(std::isnan(weight));
    EXPECT_TRUE(std::isnan(Join(weight, remainder)));
  }
}

}  // namespace
}  // namespace mplan
