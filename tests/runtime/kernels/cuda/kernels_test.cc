// Our own kernels against their reference kernels.
#include <array>
#include <cmath>

#include "runtime/kernels/elementwise/cases.h"
#include "runtime/kernels/loss/cases.h"
#include "runtime/kernels/movement/cases.h"
#include "runtime/kernels/norm/cases.h"
#include "runtime/kernels/random.h"
#include "runtime/kernels/rope/cases.h"
#include "runtime/kernels/sums/cases.h"
#include "runtime/kernels/tokens/cases.h"
#include "runtime/kernels/update/cases.h"
#include "runtime/kernels/update_rule.h"
#include "tests/runtime/kernels/cuda/fixture.h"

namespace mplan {
namespace {

struct Layout {
  Shape shape;
  int64_t skew = 0;
};

// Tiny, ragged, wide, wide but misaligned, and more rows than blocks.
constexpr std::array<Layout, 6> kLayouts = {
    {{{1, 2}}, {{7, 50}}, {{33, 896}}, {{5, 64}, 1}, {{3, 1027}}, {{1100, 24}}}};

class Kernels : public TypedGpuTest {
 protected:
  void ExpectMatch(const std::function<void(Case&)>& build, const Expectation& expected = {}) {
    EXPECT_EQ(FaultsOf(GetParam(), build, expected), "");
  }

  void ExpectMatchInEachLayout(const std::function<void(Case&, Shape)>& build) {
    for (const Layout& layout : kLayouts) {
      ExpectMatch([&](Case& c) {
        c.skew = layout.skew;
        build(c, layout.shape);
      });
    }
  }

  void ExpectMatchingSums(const std::function<void(Case&, Shape)>& build) {
    for (const bool accumulate : {false, true}) {
      ExpectMatchInEachLayout([&](Case& c, Shape shape) {
        c.accumulate = accumulate;
        build(c, shape);
      });
    }
  }
};
INSTANTIATE_TEST_SUITE_P(Small, Kernels, testing::Values(pb::F32, pb::BF16, pb::F16), TypeName);

TEST_P(Kernels, Embed) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    c.Join(pb::TENSOR, 1, 3);
    AddEmbed(c, shape, 11);
    AddEmbed(c, shape, 11, {.addend = true});
    AddEmbed(c, shape, 11, {.in_place = true, .addend = true});
  });
}

// With 1,100 rows, these tables give runs of equal ids well above, around and below 32 rows.
TEST_P(Kernels, EmbedBackward) {
  ExpectMatchingSums([](Case& c, Shape shape) {
    for (const int64_t table_rows : {1, 4, 33, 256}) AddEmbedBackward(c, shape, table_rows);
  });
}

TEST_P(Kernels, EmbedBackwardOfAShare) {
  ExpectMatchingSums([](Case& c, Shape shape) {
    c.Join(pb::TENSOR, 1, 3);
    AddEmbedBackward(c, shape, 8);
  });
}

TEST_P(Kernels, EmbedBackwardOfByteText) {
  ExpectMatch([](Case& c) {
    const pb::EmbedBackward& op = AddEmbedBackward(c, {9000, 264}, 257);
    for (int64_t row = 0; row < 9000; row += 3) c.Set(op.ids(), row, 0, ' ');
  });
}

// The tokens lie before, at both ends of, and after this member's rows.
TEST_P(Kernels, EmbedBackwardWithPadToken) {
  ExpectMatchingSums([](Case& c, Shape shape) {
    c.Join(pb::TENSOR, 1, 3);
    for (const uint32_t token : {0, 8, 15, 16}) AddEmbedBackward(c, shape, 8).set_pad_token(token);
  });
}

// So many rows are sorted in another way. The padding makes a long run, and then a short one.
TEST_P(Kernels, EmbedBackwardWithPadTokenInManyRows) {
  for (const int64_t stride : {3, 1000}) {
    ExpectMatch([stride](Case& c) {
      pb::EmbedBackward& op = AddEmbedBackward(c, {9000, 264}, 1000);
      op.set_pad_token(0);
      for (int64_t row = 0; row < 9000; row += stride) c.Set(op.ids(), row, 0, 0);
    });
  }
}

TEST_P(Kernels, Add) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    AddAdd(c, shape, {.addend = true});
    AddAdd(c, shape, {.in_place = true, .bias = true});
    AddAdd(c, shape, {.dropout = 0.5});
    AddAdd(c, shape, {.in_place = true, .addend = true, .bias = true, .dropout = 0.1F});
  });
}

TEST_P(Kernels, Norm) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    for (const bool layer_norm : {false, true}) {
      AddNorm(c, shape, {.layer_norm = layer_norm});
      AddNorm(c, shape, {.addend = true, .layer_norm = layer_norm});
      AddNorm(c, shape,
              {.in_place = true, .addend = true, .bias = true, .dropout = 0.1F, .layer_norm = layer_norm});
    }
  });
}

TEST_P(Kernels, NormBackward) {
  ExpectMatchingSums([](Case& c, Shape shape) {
    for (const bool layer_norm : {false, true}) {
      AddNormBackward(c, shape, {.layer_norm = layer_norm});
      AddNormBackward(c, shape, {.in_place = true, .addend = true, .layer_norm = layer_norm});
    }
  });
}

TEST_P(Kernels, NormsOfLongRows) {
  for (const int64_t cols : {8192, 8200, 12289, 16384, 16392}) {
    ExpectMatch(
        [cols](Case& c) {
          AddNorm(c, {3, cols}, {.addend = true, .layer_norm = true});
          AddNormBackward(c, {3, cols}, {.addend = true, .layer_norm = true});
        },
        {.fallback = cols > 16384});
  }
}

TEST_P(Kernels, Rope) {
  for (const int head_size : {2, 10, 24, 64}) {
    ExpectMatchInEachLayout([head_size](Case& c, Shape shape) {
      AddRope(c, {shape.rows, 3L * head_size}, 3, head_size, {});
      AddRope(c, {shape.rows, 5L * head_size}, 3, head_size, {}).set_inverse(true);
      AddRope(c, {shape.rows, 5L * head_size}, 3, head_size, {.in_place = true});
    });
  }
}

TEST_P(Kernels, PartialRope) {
  for (const auto& sizes : {std::pair{2, 7}, {6, 24}, {16, 20}, {32, 64}}) {
    const auto build = [&sizes](Case& c) {
      const auto [rotated, size] = sizes;
      AddRope(c, {33, 3L * size}, 3, rotated, {}).set_head_size(size);
      AddRope(c, {33, 8L * size}, 3, rotated, {}).set_head_size(size);
      AddRope(c, {33, 8L * size}, 3, rotated, {.in_place = true}).set_head_size(size);
    };
    EXPECT_EQ(FaultsOf(GetParam(), build), "") << sizes.first << " of " << sizes.second;
  }
}

TEST_P(Kernels, Multiply) {
  const auto build = [](Case& c, Shape shape) {
    for (const int64_t y_cols : {shape.cols, int64_t{1}}) {
      for (const bool sigmoid : {false, true}) {
        for (const bool in_place : {false, true}) {
          AddMultiply(c, shape, y_cols, {.in_place = in_place}).set_sigmoid(sigmoid);
          AddMultiplyBackward(c, shape, y_cols, {.in_place = in_place}).set_sigmoid(sigmoid);
        }
      }
    }
  };
  ExpectMatchInEachLayout(build);
  // One column in all, and rows that take a block several turns.
  for (const Shape shape : {Shape{9, 1}, Shape{5, 7168}, Shape{5, 4099}})
    ExpectMatch([&](Case& c) { build(c, shape); });
}

TEST_P(Kernels, MultiplyBySigmoidsFarFromZero) {
  ExpectMatch([](Case& c) {
    const auto saturate = [&c](auto& op) {
      op.set_sigmoid(true);
      c.Set(op.y(), 0, 0, -300);
      c.Set(op.y(), 1, 0, 300);
    };
    for (const int64_t y_cols : {8, 1}) {
      saturate(AddMultiply(c, {4, 8}, y_cols));
      saturate(AddMultiplyBackward(c, {4, 8}, y_cols));
    }
  });
}

TEST_P(Kernels, Activations) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    for (const pb::Nonlinearity function : kNonlinearities) {
      AddActivation(c, shape, function);
      AddActivationBackward(c, shape, function, {});
      AddActivationBackward(c, shape, function, {.in_place = true});
    }
  });
}

TEST_P(Kernels, ActivationsFarFromZero) {
  ExpectMatch([](Case& c) {
    for (const pb::Nonlinearity function : kNonlinearities) {
      for (const TensorId x :
           {AddActivation(c, {1, 8}, function).x(), AddActivationBackward(c, {1, 8}, function, {}).x()}) {
        c.Set(x, 0, 0, -300);
        c.Set(x, 0, 1, 300);
      }
    }
  });
}

TEST_P(Kernels, CrossEntropy) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    const auto cols = static_cast<int>(shape.cols);
    AddCrossEntropy(c, shape, cols, {});
    AddCrossEntropy(c, shape, cols - cols / 3, {.in_place = true});
    pb::CrossEntropy& evaluation = AddCrossEntropy(c, shape, cols, {.in_place = true});
    evaluation.clear_d_logits();
    evaluation.clear_state();
  });
}

// Some of these rows fit in shared memory, and some do not.
TEST_P(Kernels, CrossEntropyOfLargeVocabularies) {
  ExpectMatch([](Case& c) {
    AddCrossEntropy(c, {3, 50257}, 50257, {.in_place = true});
    AddCrossEntropy(c, {3, 50304}, 50257, {.in_place = true});
    AddCrossEntropy(c, {3, 128256}, 128256, {.in_place = true});
  });
}

TEST_P(Kernels, CrossEntropyIgnoresWhatPaddingHolds) {
  ExpectMatch([](Case& c) {
    const pb::CrossEntropy& op = AddCrossEntropy(c, {2, 24}, 13, {.in_place = true});
    for (int64_t col = 13; col < 24; ++col) c.Set(op.logits(), 1, col, NAN);
  });
}

// The first share is whole, the second partly padding and the third nothing else.
TEST_P(Kernels, SharedVocabulary) {
  for (const int member : {0, 1, 2}) {
    ExpectMatchInEachLayout([member](Case& c, Shape shape) {
      c.Join(pb::TENSOR, member, 3);
      const auto vocab = static_cast<int>(shape.cols * 3 / 2);
      AddLogitStats(c, shape, vocab);
      const TensorId stats = c.Normal(pb::F32, {3 * shape.rows, 2}, 12, 1);
      for (int64_t row = 2 * shape.rows; row < 3 * shape.rows; ++row) c.Set(stats, row, 0, -INFINITY);
      AddCrossEntropy(c, shape, vocab, {.in_place = true}).set_stats(stats);
    });
  }
}

TEST_P(Kernels, ColumnSum) {
  ExpectMatchingSums([](Case& c, Shape shape) {
    AddColumnSum(c, shape);
    AddColumnSum(c, {9 * shape.rows, 1});
  });
}

TEST_P(Kernels, AdamW) {
  ExpectMatchInEachLayout([](Case& c, Shape shape) {
    AddAdamW(c, shape.rows * shape.cols);
    AddAdamW(c, shape.rows * shape.cols, /*skipped=*/true);
  });
}

// The bias correction is at its largest in the first update, and vanishes late in a run.
TEST_P(Kernels, AdamWWithOtherBetas) {
  ExpectMatch([](Case& c) {
    for (const int64_t updates : {1, 7, 1'000'000}) {
      for (const auto& [beta1, beta2] : {std::pair{0.0, 0.0}, {0.0, 0.999}, {0.99, 0.99999}}) {
        pb::AdamW& op = AddAdamW(c, 1001);
        op.set_state(c.State({.updates = updates, .learning_rate = 0.05, .gradient_multiplier = 0.02F}));
        op.set_beta1(beta1);
        op.set_beta2(beta2);
      }
    }
  });
}

TEST_P(Kernels, Initialize) {
  for (const int member : {0, 1}) {
    ExpectMatch([member](Case& c) { AddInitialize(c, member); });
  }
}

TEST_P(Kernels, ZeroAndCopy) {
  for (const int64_t gap : {0, 3, 8}) {
    ExpectMatchInEachLayout([gap](Case& c, Shape shape) {
      c.AddOp().mutable_zero()->set_out(c.Poisoned(shape));
      pb::Copy& copy = *c.AddOp().mutable_copy();
      copy.set_x(c.Normal(shape));
      c.gap = gap;
      copy.set_out(c.Poisoned(shape));
    });
  }
}

TEST_P(Kernels, CopyOfTiles) {
  for (const Shape tile : {Shape{1, 1}, Shape{3, 5}, Shape{2, 16}}) {
    ExpectMatch([tile](Case& c) { AddCopyOfTiles(c, tile); });
  }
}

using UntypedKernels = GpuTest;

TEST_F(UntypedKernels, SplitBatch) {
  for (const auto& [member, members] : {std::pair{0, 1}, {0, 3}, {2, 3}}) {
    Case c(pb::F32);
    c.Join(pb::CONTEXT, member, members);
    const int64_t length = members == 1 ? 301 : 300;
    AddSplitBatch(c, length);
    EXPECT_EQ(Faults(*gpu_, c), "") << member << " of " << members;
  }
}

TEST_F(UntypedKernels, RopeTable) {
  for (const Shape shape : {Shape{1, 2}, Shape{131072, 10}, Shape{4096, 128}}) {
    Case c(pb::F32);
    AddRopeTable(c, shape);
    EXPECT_EQ(Faults(*gpu_, c), "");
  }
}

TEST_F(UntypedKernels, SumSquares) {
  for (const int64_t skew : {0, 1, 3}) {
    Case c(pb::F32);
    c.skew = skew;
    c.accumulate = skew == 1;
    for (const int64_t count : {1, 2, 4, 9, 4099, 100'001}) {
      AddSumSquares(c, count);
      AddSumSquares(c, count).set_x(c.Normal(pb::BF16, {1, count}));
    }
    EXPECT_EQ(Faults(*gpu_, c), "") << skew;
  }
}

TEST_F(UntypedKernels, AdamWWithEachPartInBf16) {
  for (const int64_t count : {13, 4096}) {
    Case c(pb::BF16);
    const Shape shape{1, count};
    for (int narrow = 1; narrow < 8; ++narrow) {
      pb::AdamW& op = AddAdamW(c, count);
      if ((narrow & 1) != 0) op.set_gradients(c.Normal(shape));
      if ((narrow & 2) != 0) {
        op.set_exp_avg(c.Normal(pb::BF16, shape, 0, 0.01F));
        op.set_exp_avg_sq(c.Normal(pb::BF16, shape, 1e-4F, 1e-5F));
      }
      if ((narrow & 4) != 0) {
        op.set_master(c.Normal(pb::BF16, shape, 0, 0.1F));
        op.clear_weights();
      }
    }
    EXPECT_EQ(Faults(*gpu_, c), "") << count;
  }
}

TEST_F(UntypedKernels, PrepareUpdate) {
  for (const float squares : {1e4F, 1e9F, INFINITY, NAN}) {
    Case c(pb::F16);
    pb::Optimizer& optimizer = *c.plan.mutable_optimizer();
    optimizer.set_clip(1);
    optimizer.mutable_rate()->set_peak(1e-3);
    optimizer.mutable_rate()->set_decay(pb::LearningRate::COSINE);
    optimizer.mutable_loss_scale()->set_window(5);
    StepState state{.step_samples = 8,
                    .marks = {.decay_end = 1000},
                    .trained_samples = 320.5,
                    .updates = 40,
                    .loss_scale = 1024,
                    .clean_streak = 4};
    pb::PrepareUpdate& op = *c.AddOp().mutable_prepare_update();
    op.set_state(c.State(state));
    op.set_squares(c.Poisoned(pb::F32, {1, 1}));
    c.Set(op.squares(), 0, 0, squares);

    const auto ours = c.First<StepState>(BoundCase(*gpu_, c).Run(), op.state());
    PrepareUpdate(MakeUpdateRule(optimizer), squares, state);
    EXPECT_EQ(ours.skipped, std::isfinite(squares) ? 0 : 1);
    EXPECT_EQ(ours.trained_samples, state.trained_samples);
    EXPECT_EQ(ours.loss_scale, state.loss_scale);
    EXPECT_DOUBLE_EQ(ours.learning_rate, state.learning_rate);
    EXPECT_FLOAT_EQ(ours.gradient_multiplier, state.gradient_multiplier);
  }
}

// Llama-2 7B's shapes.
class RealKernels : public GpuTest {
 protected:
  static constexpr Shape kHidden{4096, 4096};

  void ExpectMatch(const std::function<void(Case&)>& build) { EXPECT_EQ(FaultsOf(pb::BF16, build), ""); }
};

TEST_F(RealKernels, Embed) {
  ExpectMatch([](Case& c) { AddEmbed(c, kHidden, 32000); });
}

TEST_F(RealKernels, EmbedBackward) {
  ExpectMatch([](Case& c) { AddEmbedBackward(c, kHidden, 32000); });
}

TEST_F(RealKernels, ResidualStream) {
  ExpectMatch([](Case& c) {
    c.accumulate = true;
    AddAdd(c, kHidden, {.in_place = true, .addend = true});
    AddNorm(c, kHidden, {.in_place = true, .addend = true});
    AddNormBackward(c, kHidden, {.in_place = true, .addend = true});
    AddColumnSum(c, kHidden);
  });
}

TEST_F(RealKernels, Rope) {
  ExpectMatch([](Case& c) { AddRope(c, {4096, 12288}, 64, 128, {.in_place = true}); });
}

TEST_F(RealKernels, Swiglu) {
  ExpectMatch([](Case& c) { AddActivation(c, {4096, 11008}, pb::SWIGLU); });
}

TEST_F(RealKernels, SwigluBackward) {
  ExpectMatch([](Case& c) { AddActivationBackward(c, {4096, 11008}, pb::SWIGLU, {.in_place = true}); });
}

TEST_F(RealKernels, SharedExpertsGate) {
  ExpectMatch([](Case& c) {
    AddMultiply(c, kHidden, 1, {.in_place = true}).set_sigmoid(true);
    AddMultiplyBackward(c, kHidden, 1, {.in_place = true}).set_sigmoid(true);
  });
}

TEST_F(RealKernels, CrossEntropy) {
  ExpectMatch([](Case& c) { AddCrossEntropy(c, {4096, 32000}, 32000, {.in_place = true}); });
}

TEST_F(RealKernels, Update) {
  ExpectMatch([](Case& c) {
    AddSumSquares(c, kHidden.rows * kHidden.cols + 3);
    AddAdamW(c, kHidden.rows * kHidden.cols + 3);
  });
}

// Too large for the host: the device makes its own inputs, and only single values come back.
TEST_F(RealKernels, CountsBeyondTwoToThe31) {
  constexpr int64_t kCount = (int64_t{1} << 31) + (int64_t{1} << 26);
  if (gpu_->Memory().value_or(MemoryUse{}).total_bytes < 20 * kCount)
    GTEST_SKIP() << "This GPU is too small.";
  Case c(pb::F32);
  pb::AdamW& adam = AddAdamW(c, 1);
  pb::SumSquares& squares = AddSumSquares(c, 1);
  int64_t arena_bytes = std::ssize(c.image);
  for (const TensorId id : {adam.gradients(), adam.master(), adam.exp_avg(), adam.exp_avg_sq()}) {
    pb::Tensor& tensor = *c.program().mutable_tensors(static_cast<int>(id));
    tensor.set_cols(kCount);
    tensor.set_stride(kCount);
    c.program().mutable_buffers(static_cast<int>(tensor.buffer()))->set_offset(arena_bytes);
    arena_bytes += 4 * kCount;
    if (id != adam.gradients()) c.AddOp().mutable_zero()->set_out(id);
  }
  squares.set_x(adam.gradients());
  pb::Parameter& parameter = *c.plan.add_parameters();
  parameter.set_rows(kCount / 4096);
  parameter.set_cols(4096);
  parameter.set_deviation(1);
  pb::Bucket& bucket = *c.program().add_buckets();
  bucket.set_weights(adam.gradients());
  bucket.add_pieces()->set_rows(parameter.rows());
  bucket.mutable_pieces(0)->set_cols(parameter.cols());
  c.AddOp().mutable_initialize()->set_out(adam.gradients());

  const Rank rank = c.rank();
  const Binding binding{.rank = rank, .arena = gpu_->Allocate(arena_bytes)};
  gpu_->Copy(binding.arena, c.image.data(), std::ssize(c.image));
  for (int i = c.ops().size() - 1; i >= 0; --i) gpu_->Bind(c.ops()[i], binding).launch(gpu_->MainStream());
  const auto read = [&](TensorId id, int64_t index) {
    float value = 0;
    gpu_->Copy(&value, binding[id].As<float>() + index, sizeof value);
    gpu_->Synchronize();
    return value;
  };
  EXPECT_NEAR(read(squares.out(), 0) / squares.weight() / kCount, 1, 1e-3);
  for (const int64_t index : {int64_t{0}, int64_t{1} << 31, kCount - 1}) {
    const float gradient = read(adam.gradients(), index);
    EXPECT_NEAR(gradient, RandomNormal(0, index), 1e-5);
    EXPECT_NEAR(read(adam.exp_avg(), index), 0.1 * 0.02 * gradient, 1e-8);
    EXPECT_LT(read(adam.master(), index) * gradient, 0);
  }
}

}  // namespace
}  // namespace mplan
