// From a plan's tensors to what the kernels and libraries take.
#pragma once

#include <span>

#include "runtime/kernels/binding.h"
#include "runtime/kernels/cuda/kernels.h"
#include "schema/error.h"

namespace mplan::gpu {

inline cudaStream_t ToCuda(Stream stream) { return static_cast<cudaStream_t>(stream); }

inline Type ToType(pb::DType dtype) {
  if (dtype == pb::F32) return Type::kF32;
  if (dtype == pb::BF16) return Type::kBf16;
  if (dtype == pb::F16) return Type::kF16;
  throw Error("it has an operand of type {} where a floating-point type belongs", DTypeName(dtype));
}

inline Matrix ToMatrix(const View& view) {
  return view ? Matrix{view.data, ToType(view.dtype), view.rows, view.cols} : Matrix{};
}

// What the libraries and the widest loads ask of an operand's address.
inline constexpr int kOperandAlignment = 16;

inline bool IsAligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kOperandAlignment == 0;
}

// The part of a workspace that starts at a multiple of kBufferAlignment, as the libraries demand.
inline std::span<std::byte> ToWorkspace(const View& view) {
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(view.data) % kBufferAlignment);
  if (view.bytes() <= skipped) return {};
  return {view.data + skipped, static_cast<size_t>(view.bytes() - skipped)};
}

// Thrown while binding an op that only its reference twin can run.
class NoFastKernel : public Error {
 public:
  using Error::Error;
};

template <typename Args>
Kernel Launcher(const Args& args) {
  return {.launch = [args](Stream stream) { Launch(args, ToCuda(stream)); }};
}

// Finds an op's operands, and checks their types.
class OperandFinder {
 public:
  explicit OperandFinder(const Binding& binding) : binding_(binding), rank_(binding.rank) {}

 protected:
  View Typed(TensorId id, pb::DType dtype) const {
    const View view = binding_[id];
    if (view && view.dtype != dtype) {
      throw Error("it has an operand of type {} where {} belongs", DTypeName(view.dtype), DTypeName(dtype));
    }
    return view;
  }

  float* Floats(TensorId id) const { return Typed(id, pb::F32).As<float>(); }
  int32_t* Ints(TensorId id) const { return Typed(id, pb::I32).As<int32_t>(); }
  int64_t* Longs(TensorId id) const { return Typed(id, pb::I64).As<int64_t>(); }
  Matrix Rows(TensorId id) const { return ToMatrix(binding_[id]); }
  Matrix Like(TensorId model, TensorId id) const { return ToMatrix(Typed(id, binding_[model].dtype)); }

  template <typename T>
  T* Workspace(TensorId id, int64_t bytes) const {
    const std::span<std::byte> workspace = ToWorkspace(binding_[id]);
    if (std::ssize(workspace) < bytes) {
      throw NoFastKernel("a kernel needs {} bytes of workspace, and the plan leaves it {}", bytes,
                         workspace.size());
    }
    return reinterpret_cast<T*>(workspace.data());
  }

  const Binding& binding_;
  const Rank& rank_;
};

}  // namespace mplan::gpu
