// Dispatch: stage this rank's tokens in its window, then pull each visiting token once and store it
// to all of its rows.
//
// Warp roles. All warps are alike and take each phase's work by ticket. Warp 0 of a block also does
// the block's waiting, and the first block to arrive opens the operation (common/operation.cuh).
//
//   count, scan  new plan: sort the routes
//   open         exchange headers; new plan: lay out every rank's rows
//   send         stage x; new plan: write the lists
//   lists        new plan: copy the lists meant for this rank
//   receive      pull rows; zero the padding
//
// Flags.
//   header_flags[r]  publishes r's header and counts, and that r has stopped reading this window.
//   data_flags[r]    publishes r's staged rows and lists. The warp that ends r's send phase stores
//                    it, after every sending warp has waited for its bulk stores and fenced.
#include "common/copy_rows.cuh"
#include "common/operation.cuh"
#include "kernels.cuh"
#include "plan/receive.cuh"
#include "plan/sort.cuh"

namespace ep {
namespace {

__device__ bool open_with_new_plan(const DispatchArgs& args, uint64_t sequence) {
  const Operation& op = args.op;
  const RouteSorter sorter(op, args.routing, sequence);
  sorter.count();
  if (elect_leader(op.channel)) {
    sorter.find_list_starts();
    Verdict verdict =
        exchange_headers(op, sequence, [&](Header& header) { sorter.report_bad_id(header); });
    if (verdict == kProceed && !lay_out_rows(op, args.routing, sequence)) verdict = kFailed;
    if (verdict == kProceed) {
      find_sources(op, sequence);
    } else {
      mark_failed(op, args.routing, sequence);
    }
    announce(op, sequence, verdict);
  }
  return may_proceed(op.channel);
}

__device__ void send(const DispatchArgs& args, uint64_t sequence, Buffer& buffer) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const int64_t row_bytes = op.header.row_bytes();
  const RouteSorter sorter(op, args.routing, sequence);
  const int num_chunks = args.makes_plan ? sorter.num_chunks() : 0;
  const bool has_readers = channel.num_ranks > 1 && op.plan.top_k > 0;
  RowCopier stager(buffer, channel.window(channel.rank), has_readers ? op.plan.num_tokens : 0,
                   row_bytes);
  buffer.acquire();  // the bulk stores below come after the peers' last reads
  Tickets tickets(&channel.own()->progress.send, num_chunks + stager.num_tickets());
  for (int ticket; tickets.next(ticket);) {
    if (ticket < num_chunks) {
      sorter.place_chunk(ticket);
    } else {
      stager.run(ticket - num_chunks,
                 [&](int token) { return Copy{args.x + token * row_bytes, nullptr, 1, token}; });
    }
  }
  buffer.drain();
  if (tickets.finish(channel.num_ranks > 1)) signal_all(channel, &Control::data_flags, sequence);
}

__device__ void zero_padding(const DispatchArgs& args) {
  const Plan& plan = args.op.plan;
  const int64_t row_bytes = args.op.header.row_bytes();
  if (plan.alignment > 1) {
    for (int local = blockIdx.x; local < plan.num_local_experts; local += gridDim.x) {
      const Segment segment = plan.segments[local];
      const int64_t gap = segment.padded_end - segment.end;
      fill(args.rows + segment.end * row_bytes, gap * row_bytes, 0, threadIdx.x, kNumThreads);
      if (args.makes_plan)
        fill(args.row_weights + segment.end, 4 * gap, 0, threadIdx.x, kNumThreads);
    }
  }
  const int64_t end = plan.segments[plan.num_local_experts - 1].padded_end;
  const int64_t tail = plan.num_rows - end;
  if (args.zeroes_tail) fill_by_grid(args.rows + end * row_bytes, tail * row_bytes, 0);
  if (args.makes_plan) fill_by_grid(args.row_weights + end, 4 * tail, 0);
}

__device__ bool receive(const DispatchArgs& args, uint64_t sequence, Buffer& buffer) {
  const Operation& op = args.op;
  const Channel& channel = op.channel;
  const int64_t row_bytes = op.header.row_bytes();
  zero_padding(args);
  if (!block_wait_for_all(channel, &Control::data_flags, sequence)) return false;
  if (args.makes_plan) copy_lists(op, args.row_weights);
  buffer.acquire();

  const WindowTable window = channel.own()->window;
  RowCopier puller(buffer, args.rows, op.plan.state->num_visits, row_bytes);
  Tickets tickets(&channel.own()->progress.receive, puller.num_tickets());
  for (int ticket; tickets.next(ticket);) {
    puller.run(ticket, [&](int index) {
      const Visit visit = op.plan.visits[index];
      const int source = visit.source;
      const char* tokens = source == channel.rank ? args.x : window.base + source * window.bytes;
      return Copy{tokens + visit.token * row_bytes, op.plan.route_rows + visit.first_route,
                  static_cast<int>(visit.num_routes), 0};
    });
  }
  buffer.drain();
  return true;
}

__global__ __launch_bounds__(kNumThreads,
                             1) void dispatch(const __grid_constant__ DispatchArgs args) {
  const Operation& op = args.op;
  const uint64_t sequence = op.channel.own()->sequence + (args.steps & kSend ? 1 : 0);
  Buffer buffer(op.channel.buffer_bytes);
  bool ok = true;
  if (args.steps & kSend) {
    ok = args.makes_plan ? open_with_new_plan(args, sequence) : open_on_plan(op, sequence);
    if (ok) send(args, sequence, buffer);
  }
  if ((args.steps & kReceive) && !(ok && receive(args, sequence, buffer))) {
    // A failed plan has only padding, which is zero. Rows that should have come are NaN.
    const uint32_t bits = op.plan.state->failed ? 0 : kNanBits;
    fill_by_grid(args.rows, op.plan.num_rows * op.header.row_bytes(), bits);
    fill_by_grid(args.row_weights, 4 * int64_t{op.plan.num_rows}, bits);
  }
  close_operation(op.channel, sequence);
}

}  // namespace

const void* dispatch_kernel() { return reinterpret_cast<const void*>(dispatch); }

}  // namespace ep
