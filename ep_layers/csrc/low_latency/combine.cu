// Low-latency combine: sum each visiting token's rows in place in shared memory, and send the sum
// by TMA to a fixed place on its source rank; then, there, sum each token's. The two halves are one
// launch or two. A float per row ("values") can travel back beside them.
//
// Warp roles. All warps sum, each a part of a row at a time. A block's last warp also stores
// headers, and waits for the flags.
//
// Flags.
//   data_flags[r]  publishes the header, sums and values that r pushed to this rank, after every
//                  warp has waited for its bulk stores. low_latency/exchange.cuh says who stores
//                  it, and why the slot is free.
#include "../common/results.cuh"
#include "../common/sum_rows.cuh"
#include "../kernels.cuh"
#include "exchange.cuh"
#include "sums.cuh"

namespace ep {
namespace {

__device__ bool has_plain_shape(const Operation& op) {
  return op.header.row_bytes() % 16 == 0 && op.plan.top_k <= 32;
}

__device__ float* values_on(const Operation& op, const Slot& slot, int rank) {
  return reinterpret_cast<float*>(slot.on(rank) + op.header.lists_offset);
}

// Whether a term is a row that another rank wrote here.
__device__ bool came_by_link(int term) { return term <= kFirstSlot; }

__device__ Term weighted_row(const CombineArgs& args, int row) {
  if (row < 0) return {};
  const int row_bytes = args.op.header.row_bytes();
  return {args.rows + int64_t{row} * row_bytes, args.weights ? args.weights[row] : 1.f};
}

// The i-th visit from another rank. The last turn is this rank's, which sends nothing.
__device__ int remote_visit(const Channel& channel, int i) {
  return i + i / (channel.num_ranks - 1);
}

__device__ char* place_at_source(const Operation& op, const Slot& slot, int index) {
  const VisitIndex visit(op.channel, index);
  const int row = op.channel.rank * static_cast<int>(op.header.slot_tokens) + visit.token;
  return slot.on(visit.rank) + row * op.header.row_bytes();
}

__device__ char* route_at_source(const Operation& op, const Slot& slot, int index, int k) {
  const VisitIndex visit(op.channel, index);
  return slot.on(visit.rank) + (visit.token * op.plan.top_k + k) * op.header.row_bytes();
}

// Where there is a warp for every short part of every visit, registers are quicker than TMA.
template <typename T>
__device__ void push_short_sum(const CombineArgs& args, const Slot& slot, int item, int num_sent,
                               int per_row) {
  const Operation& op = args.op;
  const int i = item / per_row, begin = (item - i * per_row) * kShortPart;
  if (i >= num_sent) return;
  const int index = remote_visit(op.channel, i), top_k = op.plan.top_k;
  const int row = lane_idx() < top_k ? op.plan.route_rows[index * top_k + lane_idx()] : kNoRoute;
  if (!__any_sync(kAllLanes, row >= 0)) return;
  const Term term = weighted_row(args, row);
  char* target = place_at_source(op, slot, index);
  ShortSum<T>(term, begin, op.header.row_bytes()).store(target);
}

#if EP_HAS_TMA
// A visit has one row on average, but may have none or K. So a warp takes as many visits as it has
// lanes for, and the same part of each, which evens out the warps' work.
template <typename T>
__device__ void push_sums(const CombineArgs& args, const Slot& slot, int share, int num_sent,
                          Buffer& buffer) {
  constexpr int kLargestPart = 1024;
  const Operation& op = args.op;
  const int row_bytes = op.header.row_bytes(), top_k = op.plan.top_k;
  const int batch = 32 / top_k, member = lane_idx() / top_k, k = lane_idx() - member * top_k;
  const uint32_t group = member < batch ? kAllLanes >> (32 - top_k) << (member * top_k) : 0;
  const int num_batches = ceil_div(num_sent, batch);
  const int even_part = round_up(ceil_div(row_bytes, max(1, num_warps() / num_batches)), 128);
  const int part_bytes = min(max(even_part, 512), kLargestPart);
  const int num_parts = ceil_div(row_bytes, part_bytes), num_items = num_batches * num_parts;
  const auto fetch = [&](int item, int& index) {
    const int i = item / num_parts * batch + member;
    index = args.by_route ? i : remote_visit(op.channel, i);
    return group && i < num_sent ? op.plan.route_rows[index * top_k + k] : kNoRoute;
  };
  int index, next_index, next_row = fetch(first_item(share), next_index);
#pragma unroll 1
  for (int item = first_item(share); item < num_items; item += num_warps()) {
    const int row = next_row, begin = item % num_parts * part_bytes;
    index = next_index;
    if (item + num_warps() < num_items) next_row = fetch(item + num_warps(), next_index);
    const Term term = weighted_row(args, row);
    char* target =
        args.by_route ? route_at_source(op, slot, index, k) : place_at_source(op, slot, index);
    sum_and_push<T>(buffer, target, args.by_route ? 0 : group, term, begin,
                    min(begin + part_bytes, row_bytes));
  }
}
#endif

// `num_tokens` is the most of any rank.
template <typename T>
__device__ void send(const CombineArgs& args, const Slot& slot, int share, int num_tokens,
                     Buffer& buffer) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const Plan& plan = op.plan;
  const int row_bytes = op.header.row_bytes();
  const int num_remote = num_tokens * (channel.num_ranks - 1);
  if (warp_idx() == kNumWarps - 1) {
    for_ranks_of_share(channel, share, [&](int rank) { push_header_on_plan(op, slot, rank); });
  }
  if (!slot.is_usable(op.header) || plan.top_k == 0) return;
  if (__builtin_expect(args.has_values, false)) {
#pragma unroll 1
    for (int i = share * kNumThreads + threadIdx.x; i < (num_remote + num_tokens) * plan.top_k;
         i += grid_threads()) {
      if (const int row = plan.route_rows[i]; row >= 0) {
        const VisitIndex visit(channel, i / plan.top_k);
        values_on(op, slot, visit.rank)[visit.token * plan.top_k + i % plan.top_k] =
            args.values[row];
      }
    }
  }
  // By route, this rank's own rows are sent too, so that the receiving half reads no input rows.
  const int num_sent = num_remote + (args.by_route ? num_tokens : 0);
  if (row_bytes == 0 || num_sent == 0) return;
  const int per_row = ceil_div(row_bytes, kShortPart);
  if (!args.by_route && has_plain_shape(op) && num_sent * int64_t{per_row} <= num_warps()) {
    return push_short_sum<T>(args, slot, first_item(share), num_sent, per_row);
  }
#if EP_HAS_TMA
  if (buffer.bytes() && has_plain_shape(op)) {
    push_sums<T>(args, slot, share, num_sent, buffer);
    bulk_wait();
    return fence_proxy_global();
  }
#endif
  const RowSummer<T> summer(buffer, args.rows, args.weights, nullptr, row_bytes);
  for (int i = first_item(share); i < num_sent * (args.by_route ? plan.top_k : 1);
       i += num_warps()) {
    Sum sum;
    if (args.by_route) {
      sum = {route_at_source(op, slot, i / plan.top_k, i % plan.top_k), plan.route_rows + i, 1};
    } else {
      const int index = remote_visit(channel, i);
      sum = {place_at_source(op, slot, index), plan.route_rows + index * plan.top_k, plan.top_k};
    }
    if (!summer.is_empty(sum)) summer.sum_by_vectors(sum);
  }
}

// The receiving half's item: a short part of one of this rank's tokens. A lane has one of its
// terms.
struct TokenPart {
  int token, begin;
  int term;
  Term mine;
};

class TokenParts {
 public:
  __device__ TokenParts(const CombineArgs& args, const Slot& slot)
      : args_(args),
        plan_(args.op.plan),
        slots_(slot.on(args.op.channel.rank)),
        row_bytes_(args.op.header.row_bytes()),
        per_row_(ceil_div<uint32_t>(row_bytes_, kShortPart)) {}

  __device__ int count() const { return plan_.num_tokens * per_row_; }

  // All but `mine`, which has to wait for the term.
  __device__ TokenPart fetch(uint32_t item) const {
    if (item >= count()) return {0, 0, kNoRoute};
    const int token = item / per_row_, begin = item % per_row_ * kShortPart;
    const bool has_term = lane_idx() < plan_.top_k;
    return {token, begin, has_term ? plan_.terms[token * plan_.top_k + lane_idx()] : kNoRoute};
  }

  __device__ Term term_of(const TokenPart& part) const {
    const auto in_slot = [&](int slot) { return slots_ + int64_t{slot} * row_bytes_; };
    const int term = part.term, route = part.token * plan_.top_k + lane_idx();
    if (term == kNoRoute) return {};
    if (args_.by_route) return {in_slot(route), args_.route_weights[route]};
    if (term >= 0) return weighted_row(args_, term);
    return {term <= kFirstSlot ? in_slot(kFirstSlot - term) : nullptr, 1.f};
  }

 private:
  const CombineArgs& args_;
  const Plan& plan_;
  const char* slots_;
  int row_bytes_;
  uint32_t per_row_;
};

// Whether the receiving half goes by TokenParts, and may read before it has the verdict.
__device__ bool sums_parts(const Operation& op, const Slot& slot, int num_visits) {
  return (op.steps & kReceive) && has_plain_shape(op) && slot.is_usable(op.header) &&
         num_visits > 0;
}

__device__ TokenPart find_first_part(const CombineArgs& args, const Slot& slot, int num_visits) {
  if (!sums_parts(args.op, slot, num_visits)) return {};
  const TokenParts parts(args, slot);
  TokenPart part = parts.fetch(first_item(blockIdx.x));
  part.mine = parts.term_of(part);
  part.mine.row = settled(part.mine.row);
  return part;
}

template <typename T>
__device__ void receive(const CombineArgs& args, const Slot& slot, Verdict verdict, int num_visits,
                        TokenPart part, Buffer& buffer) {
  const Operation& op = args.op;
  const Plan& plan = op.plan;
  const int row_bytes = op.header.row_bytes();
  const auto is_agreed = [&] {
    if (verdict == kProceed) verdict = judge_headers(op.channel, slot.sequence);
    return conclude(op, slot, verdict);
  };
  if (__builtin_expect(verdict == kProceed && sums_parts(op, slot, num_visits), true)) {
    const TokenParts parts(args, slot);
#pragma unroll 1
    for (int item = first_item(blockIdx.x);;) {
      const TokenPart next = parts.fetch(item + num_warps());
      const ShortSum<T> sum(part.mine, part.begin, row_bytes);
      // A warp makes its first sum before the verdict, and stores it after.
      if (item < num_warps() && !is_agreed()) return fill_with_nan(args);
      if (item >= parts.count()) break;
      sum.store(args.y + int64_t{part.token} * row_bytes);
      if (part.begin == 0) count_rows(op.channel, came_by_link(part.term), row_bytes);
      if ((item += num_warps()) >= parts.count()) break;
      part = next;
      part.mine = parts.term_of(part);
    }
  } else {
    if (!is_agreed()) return fill_with_nan(args);
    const RowSummer<T> summer(buffer, args.rows, args.weights, slot.on(op.channel.rank), row_bytes);
    for (int64_t token = first_item(blockIdx.x); row_bytes > 0 && token < plan.num_tokens;
         token += num_warps()) {
      const int* terms = plan.terms + token * plan.top_k;
      summer.sum_by_vectors({args.y + token * row_bytes, terms, plan.top_k});
      for (int k = lane_idx(); k - lane_idx() < plan.top_k; k += 32) {
        count_rows(op.channel, k < plan.top_k && came_by_link(terms[k]), row_bytes);
      }
    }
  }
  if (args.has_values) collect_values(args, values_on(op, slot, op.channel.rank));
}

template <typename T>
__global__ __launch_bounds__(kNumThreads,
                             1) void push_combine(const __grid_constant__ CombineArgs args) {
  const Operation& op = args.op;
  Buffer buffer(op.channel.buffer_bytes);
  follow_previous_kernel();
  // It is loaded now, beside the control block. A plan that failed has no visits.
  const int num_visits = op.plan.state ? op.plan.state->num_visits : 0;
  exchange(
      op,
      [&](const Slot& slot, int share) {
        send<T>(args, slot, share, num_visits / op.channel.num_ranks, buffer);
      },
      [&](const Slot& slot) { return find_first_part(args, slot, num_visits); },
      [&](const Slot& slot, Verdict verdict, const TokenPart& first) {
        receive<T>(args, slot, verdict, num_visits, first, buffer);
      });
}

}  // namespace

const void* push_combine_kernel(DType dtype) {
  if (dtype == kBFloat16) return reinterpret_cast<const void*>(push_combine<__nv_bfloat16>);
  if (dtype == kFloat16) return reinterpret_cast<const void*>(push_combine<__half>);
  return reinterpret_cast<const void*>(push_combine<float>);
}

}  // namespace ep
