// Every call into NVSHMEM's device API.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "../common/ptx.cuh"
#include "../common/reach.cuh"
#include "calls.h"

namespace ep {
namespace {

__global__ void quiet() { nvshmem_quiet(); }

}  // namespace

__device__ void put_with_signal(void* target, const void* source, size_t bytes, uint64_t* signal,
                                uint64_t amount, int pe) {
  nvshmemx_putmem_signal_nbi_warp(target, source, bytes, signal, amount, NVSHMEM_SIGNAL_ADD, pe);
}

// On some machines a signal shows before the data that the network card wrote ahead of it. A test
// that succeeds, as this one always does, has NVSHMEM flush them.
__device__ void acquire_puts(uint64_t* signals, int count) {
  __syncwarp();
  if (lane_idx() == 0) nvshmem_uint64_test_all(signals, count, nullptr, NVSHMEM_CMP_GE, 0);
  __syncwarp();
}

const void* quiet_kernel() { return reinterpret_cast<const void*>(quiet); }

}  // namespace ep
