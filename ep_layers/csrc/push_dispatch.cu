// Low-latency dispatch: cast each token and push it once into a fixed place on each of its ranks;
// then, there, copy it to its rows. The two halves are one launch or two.
//
// Warp roles. Sending: a block's last warp pushes routes, counts and headers, and the others push
// pieces of rows. Receiving: warp 0 waits for the flags and lays out the segments, and then all
// warps copy pieces of rows. Rows go through registers, which is quicker than TMA for so few.
//
// Flags.
//   data_flags[r]  publishes the header, routes, counts and rows that r pushed to this rank.
//                  low_latency/exchange.cuh says who stores it, and why the slot is free.
#include "common/pieces.cuh"
#include "common/results.cuh"
#include "kernels.cuh"
#include "low_latency/routes.cuh"

namespace ep {
namespace {

// For one warp: the ranks that a token goes to.
__device__ RankSet find_targets(const DispatchArgs& args, int token) {
  const Operation& op = args.op;
  RankSet targets = {};
  for (int first = 0; first < op.plan.top_k; first += 32) {
    const int k = first + lane_idx(), route = token * op.plan.top_k + k;
    int target = -1;
    if (k < op.plan.top_k && args.makes_plan) {
      const int64_t id = args.routing.id(route);
      if (id >= 0 && id < op.header.num_experts) target = int(id) / op.plan.num_local_experts;
    } else if (k < op.plan.top_k) {
      const int term = op.plan.terms[route];
      if (term >= 0) target = op.channel.rank;
      if (term <= kFirstSlot) target = (kFirstSlot - term) / int(op.header.slot_tokens);
    }
    add_from_lanes(targets, target, op.channel.num_ranks);
  }
  return targets;
}

template <typename T>
__device__ void send(const DispatchArgs& args, const Slot& slot, int share, int* shared) {
  constexpr int kRowWarps = kNumWarps - 1;
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  if (warp_idx() == kRowWarps) {
    for_ranks_of_share(channel, share, [&](int rank) {
      if (args.makes_plan) return push_routes(args, slot, rank, shared);
      store_header(channel, rank, slot.sequence, header_word_on_plan(op));
    });
    return;
  }
  if (!slot.is_usable(op.header) || (!args.makes_plan && op.plan.state->failed)) return;
  const int64_t row_bytes = op.header.row_bytes(), wire_bytes = op.header.wire_bytes();
  with_piece<T, 64, true>(op.header, [&](auto piece) {
    const int per_row = piece.pieces_per_row();
    for (int item = share + gridDim.x * warp_idx(); item < op.plan.num_tokens * per_row;
         item += gridDim.x * kRowWarps) {
      const int token = item / per_row;
      if (args.makes_plan && op.plan.top_k > 0) {
        const int id_bytes = args.routing.ids_are_int64 ? 8 : 4;
        prefetch(static_cast<const char*>(args.routing.ids) + token * op.plan.top_k * id_bytes);
      }
      piece.load_input(args.x + token * row_bytes, item % per_row);
      const RankSet targets = find_targets(args, token);
      const int64_t offset = (channel.rank * op.header.slot_tokens + token) * wire_bytes;
#pragma unroll 1
      for (int turn = 0, rank = channel.rank; turn < channel.num_ranks; ++turn) {
        if (++rank == channel.num_ranks) rank = 0;
        if (contains(targets, rank)) piece.store_wire(slot.on(rank) + offset);
      }
    }
  });
}

// find_row(visit, k, records, seen) is RowLayout's.
template <typename T, typename FindRow>
__device__ void place_rows(const DispatchArgs& args, const Slot& slot, int num_visits,
                           FindRow find_row) {
  const Operation& op = args.op;
  const char* rows = slot.on(op.channel.rank);
  with_piece<T, 112, false>(op.header, [&](auto piece) {
    const int per_row = piece.pieces_per_row(), num_items = num_visits * per_row;
    const int stride = gridDim.x * kNumWarps;
    for (int item = blockIdx.x + gridDim.x * warp_idx(); item < num_items; item += stride) {
      const int index = item / per_row;
      const VisitIndex visit(op.channel, index);
      const char* wire =
          rows + (visit.rank * op.header.slot_tokens + visit.token) * op.header.wire_bytes();
      // With a warp to spare for every piece, do not wait to learn whether this one is needed.
      bool loaded = num_items <= stride;
      if (loaded) piece.load_wire(wire, item % per_row);
      RankSet seen = {};
      for (int first = 0; first < op.plan.top_k; first += 32) {
        const int row = find_row(index, first + lane_idx(), item % per_row == 0, seen);
        for (uint32_t lanes = __ballot_sync(kAllLanes, row >= 0); lanes; lanes &= lanes - 1) {
          if (!loaded) piece.load_wire(wire, item % per_row);
          loaded = true;
          piece.store_output(args.output, __shfl_sync(kAllLanes, row, __ffs(lanes) - 1));
        }
      }
    }
  });
}

template <typename T>
__device__ void receive(const DispatchArgs& args, const Slot& slot, Verdict verdict, int* shared) {
  const Operation& op = args.op;
  const Plan& plan = op.plan;
  const RowLayout layout(args, slot, shared);
  if (verdict == kProceed) {
    if (args.makes_plan) layout.load();
    verdict = judge_headers(op.channel, slot.sequence);
  }
  if (verdict == kProceed && args.may_overflow && !layout.all_fit()) verdict = kFailed;
  if (!conclude(op, slot, verdict)) {
    if (args.makes_plan && blockIdx.x == 0) mark_failed(op, args.routing, slot.sequence);
    return fill_failed(op, args.output, args.makes_plan || plan.state->failed);
  }
  if (args.makes_plan) layout.scan();
  place_rows<T>(args, slot, args.makes_plan ? layout.num_visits() : plan.state->num_visits,
                [&](int visit, int k, bool records, RankSet& seen) {
                  if (args.makes_plan) return layout.find_row(visit, k, records, seen);
                  return k < plan.top_k ? plan.route_rows[visit * plan.top_k + k] : kNoRoute;
                });
  zero_padding(op, args.output, [&](int local) {
    return args.makes_plan ? layout.segment(local) : plan.segments[local];
  });
}

template <typename T>
__global__ __launch_bounds__(kNumThreads,
                             1) void push_dispatch(const __grid_constant__ DispatchArgs args) {
  __shared__ int shared[RowLayout::kSharedWords];
  exchange(
      args.op, [&](const Slot& slot, int share) { send<T>(args, slot, share, shared); },
      [&](const Slot& slot, Verdict verdict) { receive<T>(args, slot, verdict, shared); });
}

}  // namespace

const void* push_dispatch_kernel(DType dtype, bool casts) {
  return kernel_for_pieces(dtype, casts, [](auto* type) {
    return reinterpret_cast<const void*>(push_dispatch<std::remove_pointer_t<decltype(type)>>);
  });
}

}  // namespace ep
