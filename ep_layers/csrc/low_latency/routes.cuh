// A low-latency plan. Each sender numbers its routes within their experts and pushes them, with its
// counts, beside the rows. Every receiving block then lays out the rows for itself, in shared
// memory.
#pragma once

#include "../kernels.cuh"
#include "exchange.cuh"

namespace ep {

__device__ inline PushedRoute* pushed_routes(const Operation& op, char* slot, int sender) {
  return reinterpret_cast<PushedRoute*>(slot + op.header.lists_offset) +
         sender * op.header.slot_tokens * op.plan.top_k;
}

__device__ inline int* pushed_counts(const Operation& op, char* slot, int sender) {
  return reinterpret_cast<int*>(pushed_routes(op, slot, op.channel.num_ranks)) +
         sender * kMaxPushedExperts;
}

// An id of 32 or 64 bits, or kNoRoute. Nothing waits for its load before it is widened, which a
// choice between loads of the two widths would do at once.
struct LoadedId {
  int low = kNoRoute, high = kNoRoute;

  LoadedId() = default;
  __device__ LoadedId(const void* ids, bool is_wide, int index, bool exists) {
    const int* words = static_cast<const int*>(ids) + (int64_t{index} << is_wide);
    if (exists) low = words[0], high = words[is_wide];
  }

  __device__ int64_t widened(bool is_wide) const {
    return is_wide ? int64_t{high} << 32 | static_cast<uint32_t>(low) : low;
  }
};

// For one warp: pushes the routes, counts and header to `target`. `counts` is shared memory. Only
// the routes to that rank's experts get their true place.
__device__ inline void push_routes(const DispatchArgs& args, const Slot& slot, int target,
                                   int* counts) {
  constexpr int kUnroll = 4, kStep = 32 * kUnroll;
  const Operation& op = args.op;
  const int num_experts = op.header.num_experts, lane = lane_idx();
  const int num_routes = op.header.refusal ? 0 : op.plan.num_tokens * op.plan.top_k;
  const uint32_t num_local = op.plan.num_local_experts;
  const bool usable = slot.is_usable(op.header);
  PushedRoute* routes = pushed_routes(op, slot.on(target), op.channel.rank);
  LoadedId next_ids[kUnroll];
  float next_weights[kUnroll];
  const auto load = [&](int first) {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int route = first + 32 * u + lane;
      next_ids[u] = {args.routing.ids, args.routing.ids_are_int64, route, route < num_routes};
      next_weights[u] = route < num_routes ? args.routing.weights[route] : 0.f;
    }
  };
  load(0);
#pragma unroll 1
  for (int expert = lane; expert < num_experts; expert += 32) counts[expert] = 0;
  __syncwarp();
  uint32_t first_bad = UINT32_MAX;
#pragma unroll 1
  for (int first = 0; first < num_routes; first += kStep) {
    int experts[kUnroll];
    float weights[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int64_t id = next_ids[u].widened(args.routing.ids_are_int64);
      const bool valid = id >= 0 && id < num_experts;
      first_bad = min(first_bad, valid || id == kNoRoute ? UINT32_MAX : first + 32u * u + lane);
      experts[u] = valid ? id : kNoRoute;
      weights[u] = next_weights[u];
    }
    if (first + kStep < num_routes) load(first + kStep);
    // Each loop's steps are independent but for the order of the additions, so they overlap.
    uint32_t same[kUnroll];
    int places[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      // The time of a match grows with the number of different values.
      const bool goes = experts[u] - target * num_local < num_local;
      const uint32_t lanes = __match_any_sync(kAllLanes, goes ? experts[u] : kNoRoute);
      same[u] = goes ? lanes : 1u << lane;
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const bool adds = experts[u] >= 0 && __ffs(same[u]) - 1 == lane;
      places[u] = adds ? atomicAdd(&counts[experts[u]], __popc(same[u])) : 0;
      __syncwarp();
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int route = first + 32 * u + lane;
      const int place = __shfl_sync(kAllLanes, places[u], __ffs(same[u]) - 1) +
                        __popc(same[u] & ((1u << lane) - 1));
      if (usable && route < num_routes) routes[route] = {experts[u], place, weights[u]};
    }
  }
  int* pushed = pushed_counts(op, slot.on(target), op.channel.rank);
  int most = 0;
#pragma unroll 4
  for (int expert = lane; expert < num_experts; expert += 32) {
    const int count = counts[expert];
    if (usable) pushed[expert] = count;
    most = max(most, count);
  }
  first_bad = __reduce_min_sync(kAllLanes, first_bad);
  const bool overflows =
      args.output.packing.room && __any_sync(kAllLanes, most > op.header.slot_tokens);
  const uint4 word = header_word(op, [&](Header& header) {
    if (overflows) header.refusal = 1;  // an InvalidInput, whose message the host has left ready
    if (first_bad == UINT32_MAX) return;
    header.bad_token = first_bad / op.plan.top_k;
    header.bad_id = args.routing.id(first_bad);
  });
  store_header(op.channel, target, slot.sequence, word);
}

// A lane's route: number `k` of visit `index`, which is number `member` of those of its warp.
struct LaneRoute {
  int index, member, k;
  VisitIndex visit;
  const void* address;  // in the window, or in a saved plan; null if it can have none
};

__device__ inline LaneRoute find_route(const DispatchArgs& args, const Slot& slot, int index,
                                       int member, int k) {
  const Operation& op = args.op;
  const int top_k = op.plan.top_k;
  const VisitIndex visit(op.channel, index);
  const void* address = op.plan.route_rows + index * top_k + k;
  if (args.makes_plan) {
    address = pushed_routes(op, slot.on(op.channel.rank), visit.rank) + (visit.token * top_k + k);
  }
  const bool fits = k < top_k && visit.token < op.header.slot_tokens;
  return {index, member, k, visit, fits ? address : nullptr};
}

// It may be of a token that the sender does not have. On a saved plan, its `place` is its row.
__device__ inline PushedRoute read_route(const DispatchArgs& args, const LaneRoute& lane) {
  PushedRoute route = {kNoRoute, kNoRoute};
  if (lane.address != nullptr && args.makes_plan) {
    const int4 bits = __ldcg(static_cast<const int4*>(lane.address));
    memcpy(&route, &bits, sizeof(route));
  } else if (lane.address != nullptr) {
    route.place = __ldcg(static_cast<const int*>(lane.address));
  }
  return route;
}

// One block's view of where this rank's rows go. On a saved plan, that is what the plan says.
class RowLayout {
 public:
  static constexpr int kSharedWords = 2 * kMaxPushedExperts + kMaxRanks + 2;

  __device__ RowLayout(const DispatchArgs& args, const Slot& slot, int* shared)
      : args_(args),
        op_(args.op),
        slot_(slot),
        num_local_(op_.plan.num_local_experts),
        starts_(shared),
        ends_(shared + kMaxPushedExperts),
        tokens_(ends_ + kMaxPushedExperts),
        num_rows_(tokens_[kMaxRanks]),
        max_tokens_(tokens_[kMaxRanks + 1]) {}

  // For the whole block, before the headers are judged, so that the loads of both overlap.
  __device__ void load() const {
    const Channel& channel = op_.channel;
    // The first warps are the likeliest to have rows, and the last one compares the headers.
    if (const uint32_t sender = threadIdx.x - 96; sender < channel.num_ranks) {
      tokens_[sender] = channel.headers(slot_.sequence)[sender].num_tokens;
    }
    if (!args_.makes_plan || !slot_.is_usable(op_.header)) return;
    const uint32_t num_experts = op_.header.num_experts, num_local = num_local_;
#pragma unroll 1
    for (uint32_t i = (kNumThreads - 33 - threadIdx.x) % kNumThreads; i < num_experts;
         i += kNumThreads) {
      starts_[i] = count(i / num_local, channel.rank * num_local + i % num_local);
    }
  }

  // For the whole block: whether every rank has room for its rows.
  __device__ bool all_fit() const {
    bool fits = true;
    for (int target = warp_idx(); target < op_.channel.num_ranks; target += kNumWarps) {
      int64_t num_rows = 0;
      for (int local = lane_idx(); local < num_local_; local += 32) {
        int64_t total = 0;
        for (int sender = 0; sender < op_.channel.num_ranks; ++sender) {
          total += count(sender, target * num_local_ + local);
        }
        num_rows += round_up(total, int64_t{op_.plan.alignment});
      }
      num_rows = inclusive_sum(num_rows);
      if (lane_idx() == 31) {
        Header& header = op_.channel.headers(slot_.sequence)[target];
        if (blockIdx.x == 0) header.num_rows = num_rows;  // for the error message
        fits &= num_rows <= header.max_recv_rows;
      }
    }
    return __syncthreads_and(fits);
  }

  // For the whole block: turns the counts into starts.
  __device__ void scan() const {
    constexpr int kAtOnce = 8;
    const int num_ranks = op_.channel.num_ranks, room = args_.output.packing.room;
    if (warp_idx() == kNumWarps - 1 && args_.makes_plan) {
      int num_rows = 0;
#pragma unroll 1
      for (int first = 0; first < num_local_; first += 32) {
        const int local = first + lane_idx(), num_senders = local < num_local_ ? num_ranks : 0;
        int total = 0;
#pragma unroll 1
        for (int sender = 0; sender < num_senders; sender += kAtOnce) {
          int* entries = starts_ + sender * num_local_ + local;
          int counts[kAtOnce];
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            counts[i] = sender + i < num_senders ? entries[i * num_local_] : 0;
          }
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i) {
            if (sender + i < num_senders) entries[i * num_local_] = total;
            total += counts[i];
          }
        }
        int padded = total;
        if (op_.plan.alignment > 1) padded = round_up<uint32_t>(total, op_.plan.alignment);
        const int padded_end = num_rows + inclusive_sum(padded);
        num_rows = __shfl_sync(kAllLanes, padded_end, 31);
        if (local >= num_local_) continue;
        const int start = room ? local * room : padded_end - padded;
        starts_[local] = start;
        ends_[local] = start + total;
      }
      if (lane_idx() == 0) num_rows_ = num_rows;
    } else if (warp_idx() == kNumWarps - 2) {
      int most = 0;
#pragma unroll 1
      for (int sender = lane_idx(); sender < num_ranks; sender += 32) {
        most = max(most, tokens_[sender]);
      }
      most = __reduce_max_sync(kAllLanes, most);
      if (lane_idx() == 0) max_tokens_ = most;
    }
    __syncthreads();
  }

  // For one warp of the grid, after scan(): writes a new plan's segments and counts.
  __device__ void record_segments() const {
    const int num_ranks = op_.channel.num_ranks;
    const Packing& packing = args_.output.packing;
    if (lane_idx() == 0) {
      *op_.plan.state = {static_cast<int64_t>(slot_.sequence), false, num_visits()};
    }
#pragma unroll 1
    for (int local = lane_idx(); local < num_local_; local += 32) {
      const Segment own = segment(local);
      const int total = own.end - starts_[local];
      op_.plan.segments[local] = own;
      args_.routing.tokens_per_expert[local] = total;
      args_.routing.offsets[local] = packing.room ? total : own.padded_end;
      if (packing.totals) atomicAdd(&packing.totals[local], total);
      if (args_.routing.loads) add_relaxed_gpu(&args_.routing.loads[local], total);
#pragma unroll 1
      for (int sender = 0, before = 0; packing.room && sender < num_ranks; ++sender) {
        const int next = sender + 1 < num_ranks ? rows_before(sender + 1, local) : total;
        packing.ranges[local * num_ranks + sender] = int64_t{before} << 32 | (next - before);
        before = next;
      }
    }
  }

  __device__ int num_visits() const { return max_tokens_ * op_.channel.num_ranks; }
  __device__ int num_tokens(int sender) const { return tokens_[sender]; }
  __device__ Segment segment(int local) const {
    if (!args_.makes_plan) return op_.plan.segments[local];
    return {ends_[local], local + 1 < num_local_ ? starts_[local + 1] : num_rows_};
  }

  // That route's row on this rank, or kNoRoute.
  __device__ int row_of(VisitIndex visit, const PushedRoute& route) const {
    if (!exists(visit)) return kNoRoute;
    if (!args_.makes_plan) return route.place;
    const uint32_t local = route.expert - op_.channel.rank * num_local_;
    if (local >= num_local_) return kNoRoute;
    return starts_[local] + rows_before(visit.rank, local) + route.place;
  }

  // For one warp: writes each lane's route into a new plan. Where K is over 32, `seen` collects the
  // ranks that the one token's routes go to.
  __device__ void record_route(const LaneRoute& lane, const PushedRoute& route, int row,
                               RankSet& seen) const {
    const Plan& plan = op_.plan;
    const int rank = op_.channel.rank;
    const VisitIndex visit = lane.visit;
    if (lane.address && lane.index < num_visits()) {
      plan.route_rows[lane.index * plan.top_k + lane.k] = row;
    }
    if (row >= 0) args_.output.weights[row] = route.weight;
    const bool is_own = lane.address && visit.rank == rank && exists(visit);
    if (!__any_sync(kAllLanes, is_own)) return;

    const int target = is_own && route.expert >= 0 ? route.expert / num_local_ : -1;
    const int key = target < 0 ? -1 : lane.member * kMaxRanks + target;
    const bool is_first = is_first_to(key, seen, plan.top_k > 32, op_.channel.num_ranks);
    int term = row;
    if (target >= 0 && target != rank) {
      term = is_first
                 ? kFirstSlot - (target * static_cast<int>(op_.header.slot_tokens) + visit.token)
                 : kInEarlierSlot;
    }
    if (is_own) plan.terms[visit.token * plan.top_k + lane.k] = term;
  }

 private:
  __device__ bool exists(VisitIndex visit) const { return visit.token < tokens_[visit.rank]; }
  __device__ int rows_before(int sender, int local) const {
    return sender ? starts_[sender * num_local_ + local] : 0;
  }
  __device__ int count(int sender, int expert) const {
    return __ldcg(pushed_counts(op_, slot_.on(op_.channel.rank), sender) + expert);
  }

  const DispatchArgs& args_;
  const Operation& op_;
  Slot slot_;
  int num_local_;
  // [R][E/R]: counts. After scan(), each segment's first row, and then for each further sender the
  // rows that come before its own in the segment.
  int* starts_;
  int* ends_;    // [E/R]
  int* tokens_;  // [R]
  int &num_rows_, &max_tokens_;
};

}  // namespace ep
