// The local steps of forwarding: pack tokens for the network, and sum what comes back from it.
//
// Warp roles. All warps are alike, and take work in turn.
// Flags. None: nothing is shared between warps or ranks.
#include "../common/copy_rows.cuh"
#include "../common/pieces.cuh"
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
  const int64_t row_bytes = header.row_bytes();
  const int num_own = args.own_end - args.own_begin;
  const auto run = [&](auto mover, auto move) {
    for_each_of_warp(mover.num_tasks(), [&](int task) { mover.run(task, move); });
  };
  Buffer buffer(std::is_void_v<T> ? args.op.channel.buffer_bytes : 0);
#pragma unroll 1
  for (int is_own = 0; is_own < 2; ++is_own) {
    char* targets = is_own ? args.own_rows : args.output;
    const int num_rows = is_own ? num_own : args.op.plan.num_tokens - num_own;
    const int* tokens = args.index + (is_own ? args.own_begin : 0);
    const auto row_of = [&](int i) { return is_own || i < args.own_begin ? i : i + num_own; };
    if constexpr (std::is_void_v<T>) {
      run(RowCopier(buffer, targets, num_rows, row_bytes), [&](int i) {
        const int row = row_of(i), token = tokens[row];
        return Copy{args.input + max(token, 0) * row_bytes, nullptr, token >= 0, row};
      });
    } else {
      with_piece<T, 112, true>(header, [&](auto empty) {
        run(PieceTasks(empty, num_rows), [&](auto& piece, int i, int index) {
          const int row = row_of(i), token = tokens[row];
          if (token < 0) return;
          piece.load_input(args.input + token * row_bytes, index);
          piece.store_wire(targets + row * header.wire_bytes());
        });
      });
    }
  }
  buffer.finish();
}

template <typename T>
__global__ __launch_bounds__(kNumThreads, 1) void sum(const __grid_constant__ ForwardingArgs args) {
  const Plan& plan = args.op.plan;
  const int64_t num_values = int64_t{plan.num_tokens} * args.values_top_k;
  for (int64_t i = grid_thread(); i < num_values; i += grid_threads()) {
    const int k = i % args.values_top_k;
    const int64_t slot = args.slots[i / args.values_top_k * plan.top_k + k];
    args.route_values[i] = slot < 0 ? 0.f : args.values[slot * plan.top_k + k];
  }
  const int64_t row_bytes = args.op.header.row_bytes();
  if (row_bytes == 0) return;
  Buffer buffer(args.op.channel.buffer_bytes);
  RowSummer<T> summer(buffer, args.input, nullptr, args.own_rows - args.own_begin * row_bytes,
                      row_bytes);
  const int batch = items_per_task(plan.num_tokens, row_bytes >= 8192 ? 1 : 8);
  for_each_of_warp(ceil_div(plan.num_tokens, batch), [&](int task) {
    const int64_t token = task * batch + lane_idx();
    summer.run({args.output + token * row_bytes, args.index + token * plan.top_k, plan.top_k},
               min(batch, plan.num_tokens - task * batch));
  });
  buffer.finish();
}

}  // namespace

const void* forwarding_kernel(ForwardingStep step, DType dtype, bool casts) {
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
