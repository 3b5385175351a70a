// Waits in one warp until every rank is about to open the next operation. Where ranks share a GPU,
// that operation's blocks would otherwise keep their SMs from the ranks that they wait for.
//
// It only delays the operation, which makes its own waits and reports who is missing. So it gives
// up early and silently, and no rank needs to launch it.
//
// Warp roles. One warp.
// Flags. meeting_flags[r] says that r has reached this kernel. It publishes nothing.
#include "../common/sync.cuh"
#include "../kernels.cuh"

namespace ep {
namespace {

constexpr uint64_t kLongestWaitNs = 100'000'000;

__global__ void meet(const __grid_constant__ Channel channel) {
  const Control* own = channel.own();
  if (own->gave_up) return;
  const uint64_t sequence = own->sequence + 1, start = now_ns();
  signal_all(channel, &Control::meeting_flags, sequence);
  for (int r = lane_idx(); r < channel.num_ranks; r += 32) {
    while (load_relaxed_system(&own->meeting_flags[r]) < sequence &&
           load_relaxed_system(&own->header_flags[r]) < sequence &&
           now_ns() - start < kLongestWaitNs) {
      __nanosleep(100);
    }
  }
  __syncwarp();
  if (lane_idx() != 0) return;
  const int64_t waited = now_ns() - start;
  add_to_counter(channel, &Counters::busy_ns, waited);
  add_to_counter(channel, &Counters::wait_ns, waited);
}

}  // namespace

const void* meet_kernel() { return reinterpret_cast<const void*>(meet); }

}  // namespace ep
