// The second extension: NVSHMEM's host side, and the low-latency kernels as built across nodes.
// The first extension's Launcher launches them.
#include <nvshmem_host.h>
#include <pybind11/pybind11.h>

#include <cstring>

#include "../host.h"
#include "../kernels.cuh"
#include "calls.h"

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

// `buffer_bytes` is what the first extension's load_kernels returned.
void load_kernels(int device, int buffer_bytes) {
  check_version();
  DeviceGuard guard(device);
  const auto load = [](const void* kernel) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kernel), "loading");
  };
  load(quiet_kernel());
  load(leave_kernel());
  load(push_dispatch_kernel(kBFloat16, false));
  for (DType dtype : {kBFloat16, kFloat16, kFloat32}) {
    load(push_dispatch_kernel(dtype, true));
    load(push_combine_kernel(dtype));
    check(
        cudaFuncSetAttribute(push_combine_kernel(dtype),
                             cudaFuncAttributeMaxDynamicSharedMemorySize, buffer_bytes * kNumWarps),
        "reserving shared memory");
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

// A rank of this node that NVSHMEM has not mapped is far too.
void set_peer(int device, Address control, int rank, int pe, bool on_this_node) {
  DeviceGuard guard(device);
  Control* own = reinterpret_cast<Control*>(control);
  const Address mapped =
      pe == nvshmem_my_pe() ? control : reinterpret_cast<Address>(nvshmem_ptr(own, pe));
  const bool is_near = on_this_node && mapped != 0;
  const Peer peer = {is_near ? static_cast<int64_t>(mapped - control) : 0, pe, !is_near};
  check(cudaMemcpyAsync(own->peers + rank, &peer, sizeof(peer), cudaMemcpyHostToDevice,
                        cudaStreamPerThread),
        "describing a peer");
  check(cudaStreamSynchronize(cudaStreamPerThread), "describing a peer");
}

void quiet(int device) {
  DeviceGuard guard(device);
  check(cudaLaunchKernel(quiet_kernel(), 1, 1, nullptr, 0, cudaStreamPerThread), "kernel launch");
  check(cudaStreamSynchronize(cudaStreamPerThread), "waiting for puts");
}

}  // namespace
}  // namespace ep

PYBIND11_MODULE(_nvshmem, m) {
  m.attr("KERNELS") = reinterpret_cast<ep::Address>(&ep::kPushKernels);
  m.def("load_kernels", ep::load_kernels);
  m.def("world", ep::world);
  m.def("unique_id", ep::unique_id);
  m.def("start", ep::start, ep::WithoutGil());
  m.def("join", ep::join, ep::WithoutGil());
  m.def("set_peer", ep::set_peer, ep::WithoutGil());
  m.def("quiet", ep::quiet, ep::WithoutGil());
}
