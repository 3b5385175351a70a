// Passes a relay's abort on to this rank's kernels. rail.h says why.
//
// Warp roles. One warp.
// Flags. None: the kernel before this one has written the words, and later ones read host_abort.
#include "rail.h"

namespace ep::network {
namespace {

__global__ void heed_relays(const RelayArgs args) {
  volatile uint64_t* words = args.words;
  for (int hop = threadIdx.x; hop < args.num_hops; hop += blockDim.x) {
    if (words[hop] == 0) continue;
    words[args.num_hops] = 1;
    *static_cast<volatile uint64_t*>(args.host_abort) = 1;
  }
}

}  // namespace

const void* relay_kernel() { return reinterpret_cast<const void*>(heed_relays); }

}  // namespace ep::network
