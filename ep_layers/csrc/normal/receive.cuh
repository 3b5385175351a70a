// The receiver's half of a plan: where rows go, from every rank's counts, and this rank's lists.
#pragma once

#include "../kernels.cuh"
#include "work.cuh"

namespace ep {

// For the leader, once the headers are in. Lays out the rows of every rank, so that all ranks see
// an overflow together. Returns whether they all fit.
__device__ inline bool lay_out_rows(const Operation& op, const Routing& routing,
                                    uint64_t sequence) {
  const Channel& channel = op.channel;
  Control* own = channel.own();
  Report& report = channel.mailbox->report;
  const int num_local = op.plan.num_local_experts;
  bool fits = true;
  for (int target = warp_idx(); target < channel.num_ranks; target += kNumWarps) {
    int64_t num_rows = 0;
    for (int first = 0; first < num_local; first += 32) {
      const int local = first + lane_idx(), expert = target * num_local + local;
      int64_t count = 0, before_me = 0;
      if (local < num_local) {
#pragma unroll 8
        for (int source = 0; source < channel.num_ranks; ++source) {
          if (source == channel.rank) before_me = count;
          count += __ldcg(&channel.control(source)->counts[sequence % 2].totals[expert]);
        }
      }
      const int64_t padded = round_up(count, int64_t{op.plan.alignment});
      const int64_t padded_end = num_rows + inclusive_sum(padded), start = padded_end - padded;
      num_rows = __shfl_sync(kAllLanes, padded_end, 31);
      if (local >= num_local) continue;
      own->first_row[expert] = start + before_me;
      if (target != channel.rank) continue;
      op.plan.segments[local] = {static_cast<int>(start + count), static_cast<int>(padded_end)};
      routing.tokens_per_expert[local] = count;
      routing.offsets[local] = padded_end;
      if (op.report_id) report.tokens_per_expert[local] = count;
    }
    if (lane_idx() == 0) {
      Header& header = channel.headers(sequence)[target];
      header.num_rows = num_rows;  // in this rank's copy, for the error message
      fits &= num_rows <= (header.max_recv_rows < 0 ? kMaxRows : header.max_recv_rows);
      if (op.report_id && target == channel.rank) report.num_rows = num_rows;
    }
  }
  return __syncthreads_and(fits);
}

// For the leader, once the rows are laid out.
__device__ inline void count_loads(const Operation& op, const Routing& routing) {
  if (routing.loads == nullptr) return;
  for (int local = threadIdx.x; local < op.plan.num_local_experts; local += kNumThreads) {
    add_relaxed_gpu(&routing.loads[local], routing.tokens_per_expert[local]);
  }
}

// For the leader: notes where each rank will publish the lists that are meant for this one.
__device__ inline void find_sources(const Operation& op, uint64_t sequence) {
  const Channel& channel = op.channel;
  Control* own = channel.own();
  const int turn = threadIdx.x;
  fill(op.plan.groups, sizeof(VisitGroups), 0, threadIdx.x, kNumThreads);
  if (turn < channel.num_ranks) {
    const int rank = (channel.rank + 1 + turn) % channel.num_ranks;
    const int my_turn = turn_of(channel.rank, rank, channel.num_ranks);
    const Header& header = channel.headers(sequence)[rank];
    const Counts& counts = channel.control(rank)->counts[sequence % 2];
    Source source = {};
    source.routes = reinterpret_cast<const SentRoute*>(channel.window(rank) + header.lists_offset);
    source.first_routes =
        reinterpret_cast<const int*>(source.routes + header.num_tokens * header.top_k);
    source.visit_start = __ldcg(&counts.visit_start[my_turn]);
    source.num_visits = __ldcg(&counts.visit_start[my_turn + 1]) - source.visit_start;
    source.route_start = __ldcg(&counts.route_start[my_turn]);
    source.num_routes = __ldcg(&counts.route_start[my_turn + 1]) - source.route_start;
    source.tokens_per_slice = tokens_per_slice(header.num_tokens);
    own->sources[turn] = source;
  }
  __syncthreads();
  if (turn >= channel.num_ranks) return;
  int visits = 0, routes = 0;
  for (int earlier = 0; earlier < turn; ++earlier) {
    visits += own->sources[earlier].num_visits;
    routes += own->sources[earlier].num_routes;
  }
  Source& source = own->sources[turn];
  source.visits_before = visits;
  source.routes_before = routes;
  if (turn == channel.num_ranks - 1) {
    // This rank's own turn is the last, so its visits to others come before.
    *op.plan.state = {static_cast<int64_t>(sequence), false, visits + source.num_visits,
                      source.visit_start};
    if (op.report_id) {
      channel.mailbox->report.num_visits = visits + source.num_visits;
      channel.mailbox->report.num_routes = routes + source.num_routes;
    }
  }
}

struct CopiedVisit {
  Visit visit;
  int place, first_row, last_row;
};

// For one thread: copies one visit, `index` counting through the sources in turn, into the plan.
// There the sources alternate: the first visit of each, then the second of each, and so on.
__device__ inline CopiedVisit copy_visit(const Operation& op, float* row_weights, int index) {
  const Channel& channel = op.channel;
  const Source* sources = channel.own()->sources;
  int turn = 0;
  while (index >= sources[turn].visits_before + sources[turn].num_visits) ++turn;
  const Source source = sources[turn];
  const int nth = index - source.visits_before, slot = source.visit_start + nth;
  const int begin = __ldcg(&source.first_routes[slot]);
  const int end = nth + 1 < source.num_visits ? __ldcg(&source.first_routes[slot + 1])
                                              : source.route_start + source.num_routes;
  int place = 0;
  for (int other = 0; other < channel.num_ranks; ++other) {
    place += min(sources[other].num_visits, nth + (other < turn));
  }

  Visit visit;
  visit.slot = slot;
  visit.first_route = source.routes_before + begin - source.route_start;
  visit.source = (channel.rank + 1 + turn) % channel.num_ranks;
  visit.num_routes = end - begin;
  int first_row = kMaxRows, last_row = 0;
  constexpr int kAtOnce = 4;
  for (int first = 0; first < end - begin; first += kAtOnce) {
    int4 bits[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int4* route = reinterpret_cast<const int4*>(&source.routes[begin + first + i]);
      if (first + i < end - begin) bits[i] = __ldcg(route);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + i >= end - begin) break;
      SentRoute route;
      memcpy(&route, &bits[i], sizeof(route));
      op.plan.route_rows[visit.first_route + first + i] = route.row;
      op.plan.route_ids[visit.first_route + first + i] = route.id;
      row_weights[route.row] = route.weight;
      visit.token = route.token;
      first_row = min(first_row, route.row);
      last_row = max(last_row, route.row);
    }
  }
  visit.slice = visit.token / source.tokens_per_slice;
  op.plan.visits[place] = visit;
  return {visit, place, first_row, last_row};
}

// For one warp: appends each lane's visit to the list of the expert group that has `row`, unless
// that is negative. Lane g brings `start`, group g's first row.
__device__ inline void file_by_group(const Visit& visit, int row, int start, int* counts,
                                     Visit* lists) {
  int group = -1;
#pragma unroll
  for (int g = 0; g < kNumGroups; ++g) group += row >= __shfl_sync(kAllLanes, start, g);
  const uint32_t same = __match_any_sync(kAllLanes, group);
  const int leader = __ffs(same) - 1;
  int place = 0;
  if (group >= 0 && lane_idx() == leader) place = atomicAdd(counts + group, __popc(same));
  place = __shfl_sync(kAllLanes, place, leader) + __popc(same & ((1u << lane_idx()) - 1));
  place += __shfl_sync(kAllLanes, start, max(group, 0));
  if (group >= 0) lists[place] = visit;
}

// For one warp, once every rank's lists are visible: does tasks until none is left to take. The
// plan is complete when the phase that it returns has ended.
__device__ inline WorkCounter copy_lists(const Operation& op, float* row_weights) {
  const Plan& plan = op.plan;
  const int num_visits = plan.state->num_visits, num_ranks = op.channel.num_ranks;
  const int tasks_per_rank = ceil_div(ceil_div(num_visits, 32), num_ranks);
  const int start = plan.visits_by_first ? first_row_of_group(plan, lane_idx()) : 0;
  WorkCounter work(&op.channel.own()->progress.lists, tasks_per_rank * num_ranks);
  for (int task; work.next(task);) {
    // The tasks go round the sources, so that these alternate within a group too.
    const int index = 32 * (task % num_ranks * tasks_per_rank + task / num_ranks) + lane_idx();
    CopiedVisit copied = {{}, -1, -1, -1};
    if (index < num_visits) copied = copy_visit(op, row_weights, index);
    const Visit& visit = copied.visit;
    const uint32_t same = __match_any_sync(kAllLanes, static_cast<int>(visit.slice));
    const int end = __reduce_max_sync(same, copied.place + 1);
    if (lane_idx() == __ffs(same) - 1) atomicMax(&plan.groups->slice_ends[visit.slice], end);
    if (plan.visits_by_first == nullptr) continue;
    const int last_row = visit.source == op.channel.rank ? -1 : copied.last_row;
    file_by_group(visit, copied.first_row, start, plan.groups->num_by_first, plan.visits_by_first);
    file_by_group(visit, last_row, start, plan.groups->num_by_last, plan.visits_by_last);
  }
  return work;
}

}  // namespace ep
