# LibTorch from the `torch` wheel, as the targets Torch::headers, Torch::cpu and Torch::cuda.
set(MPLAN_TORCH_DIR "" CACHE PATH "The folder that holds LibTorch's include/ and lib/")
if(NOT EXISTS "${MPLAN_TORCH_DIR}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "LibTorch was not found. Run scripts/build, set MPLAN_TORCH_DIR, "
                      "or build mplan alone with -DMPLAN_RUNTIME=OFF.")
endif()

# A build with CUDA brings its own NCCL.
if(MPLAN_CUDA)
  set(replaced EXCEPT "/nvidia_nccl_[^/]*$")
endif()
mplan_install_wheel_licenses("${MPLAN_TORCH_DIR}/.." ${replaced})

# LibTorch ships its own Protobuf and fmt headers, which would hide the system's. Another LibTorch gets another
# folder, since its headers may be older than the objects that must be built again.
string(MD5 torch_hash "${MPLAN_TORCH_DIR}")
set(torch_include "${PROJECT_BINARY_DIR}/torch-include/${torch_hash}")
file(MAKE_DIRECTORY "${torch_include}")
foreach(folder ATen c10 torch)
  file(CREATE_LINK "${MPLAN_TORCH_DIR}/include/${folder}" "${torch_include}/${folder}" SYMBOLIC)
endforeach()

add_library(Torch::headers INTERFACE IMPORTED GLOBAL)
target_include_directories(Torch::headers INTERFACE "${torch_include}")

add_library(Torch::cpu INTERFACE IMPORTED GLOBAL)
target_link_libraries(Torch::cpu INTERFACE Torch::headers)
target_compile_definitions(Torch::cpu INTERFACE AT_PER_OPERATOR_HEADERS)
target_link_libraries(Torch::cpu INTERFACE "${MPLAN_TORCH_DIR}/lib/libtorch_cpu.so" "${MPLAN_TORCH_DIR}/lib/libc10.so")

# libtorch_cuda only registers kernels, so the linker would drop it.
add_library(Torch::cuda INTERFACE IMPORTED GLOBAL)
target_link_libraries(Torch::cuda INTERFACE Torch::cpu "${MPLAN_TORCH_DIR}/lib/libc10_cuda.so"
  "-Wl,--push-state,--no-as-needed" "${MPLAN_TORCH_DIR}/lib/libtorch_cuda.so" "-Wl,--pop-state")
