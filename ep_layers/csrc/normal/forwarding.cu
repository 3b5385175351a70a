// The local steps of forwarding: pack tokens for the network, sum what comes back from it, and zero
// the padding of rows that arrive in many chunks.
//
// Warp roles. All warps are alike, and take work in turn.
// Flags. None: nothing is shared between warps or ranks.
#include "../common/copy_rows.cuh"
#include "../common/pieces.cuh"
#include "../common/results.cuh"
#include "../common/sum_rows.cuh"
#include "../kernels.cuh"

namespace ep {
namespace {

template <typename Body>
__device__ void for_each_of_warp(int count, Body body) {
  for (int i = blockIdx.x + gridDim.x * warp_idx(); i < count; i += gridDim.x * kNumWarps) body(i);
}

// T is the rows' type if they are cast to FP8, and void if they are not.
template <typename T>
__global__ __launch_bounds__(kNumThreads,
                             1) void pack(const __grid_constant__ ForwardingArgs args) {
  const Header& header = args.op.header;
  const int num_rows = args.op.plan.num_tokens;
  const int64_t row_bytes = header.row_bytes();
  const auto run = [&](auto mover, auto move) {
    for_each_of_warp(mover.num_tasks(), [&](int task) { mover.run(task, move); });
  };
  if constexpr (std::is_void_v<T>) {
    Buffer buffer(args.op.channel.buffer_bytes);
    run(RowCopier(buffer, args.output.rows, num_rows, row_bytes), [&](int row) {
      const int token = args.index[row];
      return Copy{args.input + max(token, 0) * row_bytes, nullptr, token >= 0, row};
    });
    buffer.finish();
  } else {
    with_piece<T, 112, true>(header, [&](auto empty) {
      run(PieceTasks(empty, num_rows), [&](auto& piece, int row, int index) {
        if (const int token = args.index[row]; token >= 0) {
          piece.load_input(args.input + token * row_bytes, index);
          piece.store_wire(args.output.rows + row * header.wire_bytes());
        }
      });
    });
  }
}

template <typename T>
__global__ __launch_bounds__(kNumThreads, 1) void sum(const __grid_constant__ ForwardingArgs args) {
  const Plan& plan = args.op.plan;
  const int64_t row_bytes = args.op.header.row_bytes();
  if (plan.state->failed) {
    return fill(args.output.rows, plan.num_tokens * row_bytes, kNanByte, grid_thread(),
                grid_threads());
  }
  Buffer buffer(args.op.channel.buffer_bytes);
  RowSummer<T> summer(buffer, args.input, nullptr, nullptr, row_bytes);
  for_each_of_warp(plan.num_tokens, [&](int64_t token) {
    summer.run({args.output.rows + token * row_bytes, args.index + token * plan.top_k, plan.top_k},
               1);
  });
  buffer.finish();
}

__global__ __launch_bounds__(kNumThreads,
                             1) void clear_padding(const __grid_constant__ ForwardingArgs args) {
  if (args.op.channel.own()->gave_up) return fill_failed(args.op, args.output, false);
  zero_padding(args.op, args.output, [&](int local) { return args.op.plan.segments[local]; });
}

}  // namespace

const void* forwarding_kernel(ForwardingStep step, DType dtype, bool casts) {
  if (step == kClearPadding) return reinterpret_cast<const void*>(clear_padding);
  if (step == kPack) {
    return kernel_for_pieces(dtype, casts, [](auto* type) {
      return reinterpret_cast<const void*>(pack<std::remove_pointer_t<decltype(type)>>);
    });
  }
  if (dtype == kBFloat16) return reinterpret_cast<const void*>(sum<__nv_bfloat16>);
  if (dtype == kFloat16) return reinterpret_cast<const void*>(sum<__half>);
  return reinterpret_cast<const void*>(sum<float>);
}

}  // namespace ep
