// Low-latency dispatch: cast each token and push it once into a fixed place on each of its ranks;
// then, there, copy it to its rows. A rank with many tokens stages them in that place of its own
// window instead, and their ranks pull them. The two halves are one launch or two.
//
// Warp roles. Sending: a block's last warp pushes routes, counts and headers, and the others store
// pieces of rows. Receiving: the last warp waits for the flags and lays out the segments, and then
// all warps copy pieces of rows. Rows go through registers, which is quicker than TMA for so few.
//
// Flags.
//   data_flags[r]  publishes the header, routes, counts and rows that r pushed to this rank, and
//                  the rows that it staged. low_latency/exchange.cuh says who stores it, and why
//                  the slot is free.
#include "../common/pieces.cuh"
#include "../common/results.cuh"
#include "../kernels.cuh"
#include "routes.cuh"

namespace ep {
namespace {

__device__ bool has_wide_routes(const DispatchArgs& args) {
  return args.makes_plan && args.routing.ids_are_int64;
}

// A lane's route k of a token: an expert id for a new plan, and otherwise a term.
__device__ LoadedId load_route(const DispatchArgs& args, int token, int k) {
  const Plan& plan = args.op.plan;
  return {args.makes_plan ? args.routing.ids : plan.terms, has_wide_routes(args),
          token * plan.top_k + k, k < plan.top_k && token < plan.num_tokens};
}

// The rank that it goes to, or -1.
__device__ int target_of(const DispatchArgs& args, LoadedId loaded) {
  const Operation& op = args.op;
  const int64_t route = loaded.widened(has_wide_routes(args));
  if (!args.makes_plan && route >= 0) return op.channel.rank;
  const uint32_t index = args.makes_plan ? route : kFirstSlot - route;
  const uint32_t per_rank = args.makes_plan ? op.plan.num_local_experts : op.header.slot_tokens;
  const bool valid =
      args.makes_plan ? route >= 0 && route < op.header.num_experts : route <= kFirstSlot;
  return valid ? static_cast<int>(index / per_rank) : -1;
}

__device__ bool sends_rows(const DispatchArgs& args, const Slot& slot) {
  return slot.is_usable(args.op.header) && (args.makes_plan || !args.op.plan.state->failed);
}

// Whether a rank with so many tokens leaves its rows in its own window, for their ranks to pull.
// That adds a trip over the link, but saves writing and reading a copy on each of those ranks.
// With K over 32, a receiver would pull a row more than once.
__device__ bool is_staged(const Plan& plan, int num_tokens, int wire_bytes) {
  constexpr int64_t kLeastBytes = 64 * 1024;
  return plan.top_k <= 32 && int64_t{num_tokens} * wire_bytes >= kLeastBytes;
}

template <typename T>
__device__ void send(const DispatchArgs& args, const Slot& slot, int share, int* shared) {
  constexpr int kRowWarps = kNumWarps - 1, kPieceBytes = std::is_void_v<T> ? 2048 : 1024;
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  if (warp_idx() == kRowWarps) {
    for_ranks_of_share(channel, share, [&](int rank) {
      if (args.makes_plan) return push_routes(args, slot, rank, shared);
      push_header_on_plan(op, slot, rank);
    });
    return;
  }
  if (!sends_rows(args, slot)) return;
  const int row_bytes = op.header.row_bytes(), wire_bytes = op.header.wire_bytes();
  const int slot_tokens = op.header.slot_tokens, stride = gridDim.x * kRowWarps;
  const bool stages = is_staged(op.plan, op.plan.num_tokens, wire_bytes);
  with_piece<T, kPieceBytes / 32, true>(op.header, [&](auto piece) {
    const int per_row = piece.pieces_per_row(), num_items = op.plan.num_tokens * per_row;
#pragma unroll 1
    for (int item = first_item(share); item < num_items; item += stride) {
      const int token = item / per_row;
      LoadedId route = load_route(args, token, lane_idx());
      if (item + stride < num_items) {  // about where the next piece lies
        prefetch(args.x +
                 min((item + stride) * int64_t{kPieceBytes} + kPieceBytes / 32 * lane_idx(),
                     op.plan.num_tokens * int64_t{row_bytes} - 1));
      }
      piece.load_input(args.x + int64_t{token} * row_bytes, item - token * per_row);
      if (stages) {
        piece.store_wire(slot.on(channel.rank) +
                         (int64_t{channel.rank} * slot_tokens + token) * wire_bytes);
        if (item != token * per_row) continue;
      }
      RankSet seen = {};
#pragma unroll 1
      for (int next = 32;; next += 32) {
        const int target = target_of(args, route);
        const bool is_first = is_first_to(target, seen, op.plan.top_k > 32, channel.num_ranks);
        const int64_t row = channel.rank * slot_tokens + token;
        char* place = slot.on(target) + row * wire_bytes;
#pragma unroll 1
        for (uint32_t lanes = __ballot_sync(kAllLanes, is_first && !stages); lanes;
             lanes &= lanes - 1) {
          piece.store_wire(broadcast(place, __ffs(lanes) - 1));
        }
        if (item == token * per_row) {
          count_rows(channel, is_first && target != channel.rank, wire_bytes);
        }
        if (next >= op.plan.top_k) break;
        route = load_route(args, token, next + lane_idx());
      }
    }
  });
}

// For the whole block: draws the verdict and lays out the rows. If it fails, it fills the results.
__device__ inline bool lay_out(const DispatchArgs& args, const Slot& slot, const RowLayout& layout,
                               Verdict verdict) {
  const Operation& op = args.op;
  if (verdict == kProceed) {
    layout.load();
    verdict = judge_headers(op.channel, slot.sequence);
  }
  if (verdict == kProceed && __builtin_expect(args.may_overflow, false) && !layout.all_fit())
    verdict = kFailed;
  if (__builtin_expect(conclude(op, slot, verdict), true)) {
    layout.scan();
    const bool is_last = blockIdx.x == gridDim.x - 1 && warp_idx() == kNumWarps - 1;
    if (args.makes_plan && is_last) layout.record_segments();  // that warp has the fewest rows
    return true;
  }
  if (args.makes_plan && blockIdx.x == 0) mark_failed(op, args.routing, slot.sequence);
  if (!args.output.packing.room) {  // otherwise its counts are zero, so no row is read
    fill_failed(op, args.output, args.makes_plan || op.plan.state->failed);
  }
  return false;
}

constexpr int kPlacedLaneBytes = 112;

// The receiving half's item: the same piece of the rows of a batch of visits.
struct Item {
  int first_visit, part, num_parts;
  LaneRoute lane;
};

// Items follow from this rank's own number of tokens, so a warp finds its first ahead of the flags.
// With few tokens, a batch is one visit, and a further warp records it.
template <typename T>
__device__ Item find_item(const DispatchArgs& args, const Slot& slot, uint32_t number) {
  const Operation& op = args.op;
  uint32_t per_row;
  with_piece<T, kPlacedLaneBytes, false>(op.header,
                                         [&](auto piece) { per_row = piece.pieces_per_row(); });
  const uint32_t most = num_warps(), top_k = op.plan.top_k;
  const uint32_t num_visits = op.plan.num_tokens * op.channel.num_ranks;
  const uint32_t num_parts = per_row + (num_visits * (per_row + 1) <= most);
  uint32_t batch = 1, member = 0, k = lane_idx();
  if (num_visits * per_row > most && top_k - 1 < 16) {
    batch = min(32 / top_k, ceil_div(num_visits * per_row, most));
    member = k / top_k;
    k = member < batch ? k % top_k : top_k;
  }
  const int first = number / num_parts * batch, part = number % num_parts;
  return {first, part, static_cast<int>(num_parts),
          find_route(args, slot, first + member, member, k)};
}

// For one warp: copies a piece of each visit's row to its lanes' rows.
template <typename T>
__device__ void place_rows(const DispatchArgs& args, const Slot& slot, const RowLayout& layout,
                           const Item& item, int row) {
  const Operation& op = args.op;
  const VisitIndex visit = item.lane.visit;
  uint32_t lanes = __ballot_sync(kAllLanes, row >= 0);
  if (lanes == 0) return;
  const int wire_bytes = op.header.wire_bytes();
  const bool staged = is_staged(op.plan, layout.num_tokens(visit.rank), wire_bytes);
  const int in_slot = visit.rank * static_cast<int>(op.header.slot_tokens) + visit.token;
  const char* wire = slot.on(staged ? visit.rank : op.channel.rank) + int64_t{in_slot} * wire_bytes;
  with_piece<T, kPlacedLaneBytes, false>(op.header, [&](auto piece) {
    if (item.part >= piece.pieces_per_row()) return;
    int loaded = -1;
#pragma unroll 1
    for (; lanes; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1, member = __shfl_sync(kAllLanes, item.lane.member, lane);
      if (member != loaded) piece.load_wire(broadcast(wire, lane), item.part);
      loaded = member;
      piece.store_output(args.output, __shfl_sync(kAllLanes, row, lane));
    }
  });
}

template <typename T>
__device__ void receive(const DispatchArgs& args, const Slot& slot, Verdict verdict, Item item,
                        int* shared) {
  const Operation& op = args.op;
  const RowLayout layout(args, slot, shared);
  PushedRoute route;  // the first is loaded beside the headers
  if (verdict == kProceed && slot.is_usable(op.header)) route = read_route(args, item.lane);
  if (!lay_out(args, slot, layout, verdict)) return;
  RankSet seen = {};
#pragma unroll 1
  for (int number = first_item(blockIdx.x); item.first_visit < layout.num_visits();) {
    const int row = layout.row_of(item.lane.visit, route);
    place_rows<T>(args, slot, layout, item, row);
    if (args.makes_plan && item.part == item.num_parts - 1)
      layout.record_route(item.lane, route, row, seen);
    if (op.plan.top_k > 32 && item.lane.k - lane_idx() + 32 < op.plan.top_k) {
      item.lane = find_route(args, slot, item.first_visit, 0, item.lane.k + 32);
    } else {
      number += num_warps();
      if (number >= layout.num_visits() * item.num_parts) break;
      item = find_item<T>(args, slot, number);
      seen = {};
    }
    route = read_route(args, item.lane);
  }
  if (args.output.packing.room) return;
  zero_padding(op, args.output, [&](int local) { return layout.segment(local); });
}

template <typename T>
__global__ __launch_bounds__(kNumThreads,
                             1) void push_dispatch(const __grid_constant__ DispatchArgs args) {
  __shared__ int shared[RowLayout::kSharedWords];
  follow_previous_kernel();
  exchange(
      args.op, [&](const Slot& slot, int share) { send<T>(args, slot, share, shared); },
      [&](const Slot& slot) {
        if (!(args.op.steps & kReceive) || !slot.is_usable(args.op.header)) return Item{};
        Item item = find_item<T>(args, slot, first_item(blockIdx.x));
        item.lane.address = settled(item.lane.address);
        return item;
      },
      [&](const Slot& slot, Verdict verdict, const Item& first) {
        receive<T>(args, slot, verdict, first, shared);
      });
}

}  // namespace

const void* push_dispatch_kernel(DType dtype, bool casts) {
  return kernel_for_pieces(dtype, casts, [](auto* type) {
    return reinterpret_cast<const void*>(push_dispatch<std::remove_pointer_t<decltype(type)>>);
  });
}

}  // namespace ep
