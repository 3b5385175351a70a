// Describes a GEMM's operands to TMA, and launches it.
#include <array>

#include "../host.h"
#include "gemm.h"

namespace ep::experts {
namespace {

// Dimensions start with the innermost, which needs no stride. What lies outside reads as zeros.
CUtensorMap encode(const void* base, std::array<cuuint64_t, 4> sizes,
                   std::array<cuuint64_t, 3> strides) {
  static const auto encode_tiled =
      find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr cuuint32_t kBoxSizes[4] = {kBox, kBox, 1, 1}, kSteps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status = encode_tiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, const_cast<void*>(base), sizes.data(),
      strides.data(), kBoxSizes, kSteps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

CUtensorMap stacked(const void* matrices, cuuint64_t count, cuuint64_t rows, cuuint64_t columns) {
  const cuuint64_t pitch = 2 * columns;
  return encode(matrices, {columns, rows, count, 1}, {pitch, rows * pitch, rows * pitch});
}

// One map for all segments, in which a load chooses where the rows end. With C = kRaggedRows, the
// coordinates (column, C - (end - row), end, C) give the address of `row`: the last stride takes
// C rows off again, as C · 2^35 wraps to zero. The second coordinate leaves its bounds at `end`.
CUtensorMap ragged(const void* rows, cuuint64_t columns) {
  constexpr cuuint64_t kAny = 0x7fff0000;
  const cuuint64_t pitch = 2 * columns;
  return encode(rows, {columns, kRaggedRows, kAny, kAny}, {pitch, pitch, (1ull << 35) - pitch});
}

CUtensorMap map_of_b(Gemm gemm, const Problem& problem) {
  const int count = problem.num_experts, depth = problem.a_columns, width = problem.width;
  switch (gemm) {
    case kUp:
      return stacked(problem.b, count, (problem.activation == kSquaredRelu ? 1 : 2) * width, depth);
    case kDown:
      return stacked(problem.b, count, width, depth);
    case kDownBackward:
    case kUpBackward:
      return stacked(problem.b, count, depth, width);
    default:
      return ragged(problem.b, width);
  }
}

}  // namespace

void load_gemms(int device) {
  DeviceGuard guard(device);
  for (int gemm = 0; gemm < kNumGemms; ++gemm) {
    for (bool is_half : {false, true}) {
      check(cudaFuncSetAttribute(gemm_kernel(static_cast<Gemm>(gemm), is_half),
                                 cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
            "loading");
    }
  }
}

void launch_gemm(Gemm gemm, bool is_half, const Problem& problem, int num_sms, int cluster_size,
                 int device, uintptr_t stream) {
  DeviceGuard guard(device);
  GemmArgs args = {{}, map_of_b(gemm, problem), problem};
  if (!problem.row_index) args.a_map = ragged(problem.a, problem.a_columns);
  cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(num_sms / cluster_size * cluster_size), dim3(kThreads), kSharedBytes,
      reinterpret_cast<cudaStream_t>(stream),      &cluster,       1};
  void* pointer = &args;
  check(cudaLaunchKernelExC(&config, gemm_kernel(gemm, is_half), &pointer), "kernel launch");
}

}  // namespace ep::experts
