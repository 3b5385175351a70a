// The second extension: NVSHMEM's host side, and forwarding's network hop through it.
#include <nvshmem_host.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <tuple>
#include <vector>

#include "../host.h"
#include "hop.h"

namespace py = pybind11;

namespace ep {
namespace {

using Address = uintptr_t;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void check_nvshmem(int status, const char* call) {
  if (status == 0) return;
  throw std::runtime_error(std::string(call) + " returned " + std::to_string(status));
}

// NVSHMEM would end the process over this.
void check_version() {
  int major, minor, patch;
  nvshmemx_vendor_get_version_info(&major, &minor, &patch);
  if (major == NVSHMEM_VENDOR_MAJOR_VERSION && minor >= NVSHMEM_VENDOR_MINOR_VERSION) return;
  throw std::runtime_error("it was built for NVSHMEM " +
                           std::to_string(NVSHMEM_VENDOR_MAJOR_VERSION) + "." +
                           std::to_string(NVSHMEM_VENDOR_MINOR_VERSION) + ", and found " +
                           std::to_string(major) + "." + std::to_string(minor));
}

void load_kernels(int device) {
  check_version();
  DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  for (const void* kernel : {hop_kernel(), quiet_kernel()}) {
    check(cudaFuncGetAttributes(&attributes, kernel), "loading");
  }
}

py::object world() {
  if (nvshmemx_init_status() == NVSHMEM_STATUS_NOT_INITIALIZED) return py::none();
  return py::make_tuple(nvshmem_my_pe(), nvshmem_n_pes());
}

py::bytes unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check_nvshmem(nvshmemx_get_uniqueid(&id), "nvshmemx_get_uniqueid");
  return {reinterpret_cast<const char*>(&id), sizeof(id)};
}

// Unlike nvshmemx_init_attr, this returns its failures. Both it and join are for a new thread.
void start(int device, const std::string& id_bytes, int pe, int num_pes) {
  static nvshmemx_uniqueid_t id;  // NVSHMEM keeps its address
  if (id_bytes.size() != sizeof(id)) throw std::runtime_error("the ranks' NVSHMEMs differ");
  std::memcpy(&id, id_bytes.data(), sizeof(id));
  check(cudaSetDevice(device), "cudaSetDevice");
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check_nvshmem(nvshmemx_set_attr_uniqueid_args(pe, num_pes, &id, &attributes),
                "nvshmemx_set_attr_uniqueid_args");
  check_nvshmem(nvshmemx_hostlib_init_attr(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes),
                "nvshmemx_hostlib_init_attr");
}

// Gives our kernels the running instance's state, and takes `bytes` of its heap for good. That
// counts as one more user, so another library's nvshmem_finalize leaves the instance running.
Address join(int device, size_t bytes) {
  check(cudaSetDevice(device), "cudaSetDevice");
  nvshmemx_init_attr(0, nullptr);
  void* memory = nvshmem_malloc(bytes);
  if (memory == nullptr) throw std::runtime_error("nvshmem_malloc found no memory");
  check(cudaStreamSynchronize(cudaStreamLegacy), "copying NVSHMEM's state");
  return reinterpret_cast<Address>(memory);
}

void clear_region(int device, Address region, int num_nodes) {
  DeviceGuard guard(device);
  check(cudaMemsetAsync(reinterpret_cast<void*>(region), 0, counter_bytes(num_nodes),
                        cudaStreamPerThread),
        "clearing the signals");
  check(cudaStreamSynchronize(cudaStreamPerThread), "clearing the signals");
}

void hop(int device, const std::vector<std::tuple<Address, Address, int64_t, bool>>& parts,
         Address region, Address pes, int num_nodes, int own_hop, Address aborted, Address stream) {
  constexpr int64_t kLeastLaneBytes = 32 << 10;
  if (parts.size() > kMaxHopParts) throw std::invalid_argument("too many parts of a message");
  HopArgs args = {
      {},      reinterpret_cast<char*>(region),     reinterpret_cast<int*>(pes), num_nodes,
      own_hop, reinterpret_cast<uint64_t*>(aborted)};
  int64_t total = 0;
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto [source, target, bytes, moves_own] = parts[i];
    args.parts[i] = {reinterpret_cast<char*>(source), reinterpret_cast<char*>(target), bytes,
                     moves_own};
    total += bytes;
  }
  DeviceGuard guard(device);
  void* pointer = &args;
  const int lanes = std::clamp<int64_t>(total / kLeastLaneBytes, 1, kNumLanes);
  check(cudaLaunchKernel(hop_kernel(), lanes, kHopThreads, &pointer, 0,
                         reinterpret_cast<cudaStream_t>(stream)),
        "kernel launch");
}

void quiet(int device) {
  DeviceGuard guard(device);
  check(cudaLaunchKernel(quiet_kernel(), 1, 1, nullptr, 0, cudaStreamPerThread), "kernel launch");
  check(cudaStreamSynchronize(cudaStreamPerThread), "waiting for puts");
}

}  // namespace
}  // namespace ep

PYBIND11_MODULE(_nvshmem, m) {
  m.def("load_kernels", ep::load_kernels);
  m.def("world", ep::world);
  m.def("unique_id", ep::unique_id);
  m.def("start", ep::start, ep::WithoutGil());
  m.def("join", ep::join, ep::WithoutGil());
  m.def("region_bytes", ep::region_bytes);
  m.def("clear_region", ep::clear_region, ep::WithoutGil());
  m.def("hop", ep::hop, ep::WithoutGil());
  m.def("quiet", ep::quiet, ep::WithoutGil());
}
