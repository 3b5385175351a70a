// The experts' grouped GEMMs on Hopper, as the host sees them.
//
// N rows lie in E segments that end at `offsets`. H is the hidden size and I the expert width. A
// row of pre-activations has P values: I gates and then I ups, or only the ups. Every matrix is
// row-major, has 16-bit elements and a multiple of 8 columns, and starts at a multiple of 16 bytes.
//
// The experts' matrices in `b`, or a weight gradient's in `out`, follow one another unless there is
// a table. That gives each one's distance from the pointer, which is not negative, in 16 bytes.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace ep::experts {

enum Gemm {
  // pre = a [N, H] × b [E, P, H]ᵀ + bias, and out [N, I] = activation(pre) · weights.
  kUp,
  // out [N, H] = a [N, I] × b [E, H, I]ᵀ + bias · weights.
  kDown,
  // From a [N, H] × b [E, H, I] and pre: grad_pre, `shares`, and in `out` the result of kUp again.
  kDownBackward,
  // out [N, H] = a [N, P] × b [E, P, H].
  kUpBackward,
  // out[e] = a[segment e]ᵀ × b[segment e].
  kWeightGrad,
  // out[e] = b[segment e]ᵀ × a[segment e], for where the gathered rows are the second factor.
  kTransposedWeightGrad,
  kNumGemms
};

enum Activation { kSwiglu, kGeglu, kClampedSwiglu, kSquaredRelu };

constexpr int kBox = 64;           // rows and columns of one load, and the depth of one step
constexpr int kTileColumns = 256;  // of a block's accumulator, which has two boxes of rows
constexpr int kThreads = 384;
constexpr int kSharedBytes = 226 * 1024;
constexpr int kRaggedRows = 1 << 30;  // more than any segment has; see `ragged` in launch.cpp
constexpr int kNearBits = 30;         // of a distance in a table; see `scattered` in launch.cpp

struct Problem {
  const void* a;
  const int* row_index;  // [N] or null: row i of the operand is a[row_index[i]], within 64 GiB
  const void* b;
  void* out;
  const int* offsets;  // [E]
  uint32_t* counter;   // zero before and after the launch, which must have it to itself
  int num_experts;
  int num_rows;   // N
  int a_columns;  // the depth of the sum, except in a weight gradient
  int width;      // the columns of `out`, or of `b` in a weight gradient
  Activation activation;
  void* pre;             // [N, P]; in kUp it may be null
  void* grad_pre;        // [N, P]
  const void* bias;      // [E, P] or [E, H], or null
  const float* weights;  // [N]
  float* shares;         // [ceil(I / 256), N], whose sum is the gradient of `weights`
  bool accumulates;      // a weight gradient is added to `out`
  int longest;           // a weight gradient leaves out the experts that have more rows than this
  bool is_wide;          // its `out` is float32
  // Its expert e has the rows of segment first_segment + e. Unless this is 0, the experts are a
  // loan's slots, of which the unused get no zeros. But all do if no segment has rows, as after a
  // failed dispatch: the empty slots may then be in use.
  int first_segment;

  const int64_t* table;  // [E] or null: for `b`, or in a weight gradient for `out`

  // Except in a weight gradient, thin_a [N, rank] × thin_b is added to a × b, as further steps of
  // the same sum. thin_b is laid out as a `b` with no table, and thin_a is never gathered.
  const void* thin_a;
  const void* thin_b;
  int rank;  // 0: there is no such pair

  // See joins.cuh, and csrc/kernels.cuh for the two arrays. Either may be null.
  const uint32_t* landed;  // in kUp and kDownBackward: the dispatch before this writes `a`
  uint32_t* finished;      // in kDown: the combine after this reads `out`. It spoils `counter`.
  int num_yielding;        // that many clusters end when the tiles have reached
  float yields_from;       // this fraction of the rows
  int max_delay_ns;        // for tests: tiles are held back at random
};

struct GemmArgs {
  CUtensorMap a_map, b_map, thin_a_map, thin_b_map;
  Problem problem;
};

// In FP8, a and b are e4m3, and so are `out` in kUp and grad_pre. H and I are multiples of 128, and
// what is not FP8 is bfloat16. There are no biases or thin pairs, and kDown does not gather. The
// others gather a's scales with its rows. The tensor cores sum FP8 only along rows, so in backward
// b is transposed: [E, I, H] in kDownBackward, which has no `out`, and kDown serves for
// kUpBackward.
constexpr int kScaleBlock = 128;  // the values of a row, and the rows of a matrix, with one scale
constexpr int kBundleRows = 16;
constexpr int kFp8SharedBytes = 227 * 1024;

// N rows as `b` of a weight gradient, whose `width` is then W. The columns are one or two parts,
// each padded to whole tiles. A bundle is 16 rows of one segment, transposed, and padded with zeros
// at the segment's end. Segment e, whose first row is r, begins with bundle r / 16 + e.
struct Factor {
  void* values;   // [N / 16 + E, W, 16]
  float* scales;  // [W / 256, N], powers of two
};

struct Fp8Operands {
  const float* a_scales;  // [N, a_columns / 128]; in a weight gradient, powers of two
  const float* b_scales;  // [E, rows / 128, columns / 128], even with a table; or a Factor's
  float* out_scales;      // of `out` in kUp and of grad_pre in kDownBackward, as a_scales
  Factor hidden;          // kDownBackward writes these two, unless their values are null
  Factor grad_pre;
  int part_width;  // in a weight gradient, of b without its padding
};

// The columns of a weight gradient's b without their padding.
__host__ __device__ constexpr int width_of_factor(const Problem& problem, int part_width) {
  return problem.width >= part_width + kTileColumns ? 2 * part_width : part_width;
}

struct Fp8GemmArgs {
  GemmArgs gemm;        // except in a weight gradient, its a_columns counts pairs
  CUtensorMap out_map;  // if `out` is bfloat16
  Fp8Operands fp8;
};

const void* gemm_kernel(Gemm gemm, bool is_half, bool is_wide);
const void* fp8_gemm_kernel(Gemm gemm, bool is_wide);  // null for kUpBackward

// Loads the kernels on a device of compute capability 9.0.
void load_gemms(int device);

// Runs on at most `num_sms` SMs, in clusters of `cluster_size` blocks.
void launch_gemm(Gemm gemm, bool is_half, const Problem& problem, int num_sms, int cluster_size,
                 int device, uintptr_t stream);
void launch_fp8_gemm(Gemm gemm, const Problem& problem, const Fp8Operands& fp8, int num_sms,
                     int cluster_size, int device, uintptr_t stream);

}  // namespace ep::experts
