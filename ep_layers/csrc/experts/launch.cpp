// Describes a GEMM's operands to TMA, and launches it.
#include <array>
#include <utility>

#include "../host.h"
#include "cast.h"
#include "gemm.h"

namespace ep::experts {
namespace {

// What one load brings.
struct Box {
  CUtensorMapDataType type;
  cuuint32_t element_bytes, columns, rows;
  CUtensorMapSwizzle swizzle;
};
constexpr Box kSquare = {CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, kBox, kBox, CU_TENSOR_MAP_SWIZZLE_128B};
// The same for a result, to which TMA may add.
constexpr Box kSums = {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2, kBox, kBox, CU_TENSOR_MAP_SWIZZLE_128B};
// A step's bundles of a Factor, for half a tile's columns. A column is two elements.
constexpr Box kBundles = {CU_TENSOR_MAP_DATA_TYPE_UINT64, 8, kTileColumns,
                          kScaleBlock / kBundleRows, CU_TENSOR_MAP_SWIZZLE_NONE};

// Dimensions start with the innermost, which needs no stride. What lies outside reads as zeros.
CUtensorMap encode(const void* base, std::array<cuuint64_t, 4> sizes,
                   std::array<cuuint64_t, 3> strides, Box box = kSquare) {
  static const auto encode_tiled =
      find_in_driver<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const cuuint32_t box_sizes[4] = {box.columns, box.rows, 1, 1}, steps[4] = {1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, box.type, 4, const_cast<void*>(base), sizes.data(), strides.data(),
                   box_sizes, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, box.swizzle,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with " + std::to_string(status));
  }
  return map;
}

CUtensorMap stacked(const void* matrices, cuuint64_t count, cuuint64_t rows, cuuint64_t columns,
                    Box box = kSquare) {
  const cuuint64_t pitch = 2 * columns;
  return encode(matrices, {columns, rows, count, 1}, {pitch, rows * pitch, rows * pitch}, box);
}

// One map for matrices at any addresses. The last two coordinates are the low kNearBits bits and
// the other bits of a matrix's distance from `lowest`, in 16 bytes.
CUtensorMap scattered(const void* lowest, cuuint64_t rows, cuuint64_t columns, Box box = kSquare) {
  constexpr cuuint64_t kNear = 1ull << kNearBits;
  return encode(lowest, {columns, rows, kNear, 1 << 23}, {2 * columns, 16, 16 * kNear}, box);
}

// One map for all segments, in which a load chooses where the rows end. With C = kRaggedRows, the
// coordinates (column, C - (end - row), end, C) give the address of `row`: the last stride takes
// C rows off again, as C · 2^35 wraps to zero. The second coordinate leaves its bounds at `end`.
CUtensorMap ragged(const void* rows, cuuint64_t columns, Box box = kSquare) {
  constexpr cuuint64_t kAny = 0x7fff0000;
  const cuuint64_t pitch = box.element_bytes * columns;
  return encode(rows, {columns, kRaggedRows, kAny, kAny}, {pitch, pitch, (1ull << 35) - pitch},
                box);
}

CUtensorMap map_of_b(Gemm gemm, const Problem& problem, const void* b, int depth, bool has_table) {
  const int width = problem.width;
  const auto matrices = [&](int rows, int columns) {
    return has_table ? scattered(b, rows, columns) : stacked(b, problem.num_experts, rows, columns);
  };
  switch (gemm) {
    case kUp:
      return matrices((problem.activation == kSquaredRelu ? 1 : 2) * width, depth);
    case kDown:
      return matrices(width, depth);
    case kDownBackward:
    case kUpBackward:
      return matrices(depth, width);
    default:
      return ragged(b, width);
  }
}

// Of an FP8 GEMM whose result is bfloat16.
CUtensorMap map_of_out(Gemm gemm, const Problem& problem, int part_width) {
  if (gemm == kDown) return ragged(problem.out, problem.width, kSums);
  int rows = problem.a_columns, columns = width_of_factor(problem, part_width);
  if (gemm == kTransposedWeightGrad) std::swap(rows, columns);
  return problem.table ? scattered(problem.out, rows, columns, kSums)
                       : stacked(problem.out, problem.num_experts, rows, columns, kSums);
}

void load(const void* kernel, int shared_bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
        "loading");
}

void launch(const void* kernel, void* args, const Problem& problem, size_t shared_bytes,
            int num_sms, int cluster_size, uintptr_t stream) {
  cudaLaunchAttribute attributes[] = {{cudaLaunchAttributeClusterDimension}, early_launch()};
  attributes[0].val.clusterDim = {static_cast<unsigned>(cluster_size), 1, 1};
  const cudaLaunchConfig_t config = {
      dim3(num_sms / cluster_size * cluster_size), dim3(kThreads), shared_bytes,
      reinterpret_cast<cudaStream_t>(stream),      attributes,     problem.landed ? 2u : 1u};
  check(cudaLaunchKernelExC(&config, kernel, &args), "kernel launch");
}

}  // namespace

void load_gemms(int device) {
  DeviceGuard guard(device);
  for (int gemm = 0; gemm < kNumGemms; ++gemm) {
    for (bool is_wide : {false, true}) {
      for (bool is_half : {false, true}) {
        load(gemm_kernel(static_cast<Gemm>(gemm), is_half, is_wide), kSharedBytes);
      }
      if (const void* kernel = fp8_gemm_kernel(static_cast<Gemm>(gemm), is_wide)) {
        load(kernel, kFp8SharedBytes);
      }
    }
  }
  for (const void* kernel : cast_kernels()) load(kernel, 0);
}

void launch_gemm(Gemm gemm, bool is_half, const Problem& problem, int num_sms, int cluster_size,
                 int device, uintptr_t stream) {
  DeviceGuard guard(device);
  GemmArgs args = {{}, {}, {}, {}, problem};
  args.b_map = map_of_b(gemm, problem, problem.b, problem.a_columns, problem.table != nullptr);
  if (!problem.row_index) args.a_map = ragged(problem.a, problem.a_columns);
  if (problem.rank > 0) {
    args.thin_a_map = ragged(problem.thin_a, problem.rank);
    args.thin_b_map = map_of_b(gemm, problem, problem.thin_b, problem.rank, false);
  }
  launch(gemm_kernel(gemm, is_half, problem.is_wide), &args, problem, kSharedBytes, num_sms,
         cluster_size, stream);
}

void launch_fp8_gemm(Gemm gemm, const Problem& problem, const Fp8Operands& fp8, int num_sms,
                     int cluster_size, int device, uintptr_t stream) {
  DeviceGuard guard(device);
  const int pairs = problem.a_columns / 2;
  Fp8GemmArgs args = {{ragged(problem.a, pairs), {}, {}, {}, problem}, {}, fp8};
  if (gemm != kUp && gemm != kDownBackward && !problem.is_wide) {
    args.out_map = map_of_out(gemm, problem, fp8.part_width);
  }
  if (gemm == kWeightGrad || gemm == kTransposedWeightGrad) {
    args.gemm.b_map = ragged(problem.b, problem.width * (kBundleRows / 8), kBundles);
  } else {
    const Gemm layout = gemm == kUp ? kUp : kDown;
    args.gemm.b_map = map_of_b(layout, problem, problem.b, pairs, problem.table != nullptr);
    args.gemm.problem.a_columns = pairs;
  }
  launch(fp8_gemm_kernel(gemm, problem.is_wide), &args, problem, kFp8SharedBytes, num_sms,
         cluster_size, stream);
}

}  // namespace ep::experts
