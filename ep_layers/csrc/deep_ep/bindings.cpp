// Each function takes the fields of its struct in routes.h, and then a device and a stream.
#include "../bindings.h"

#include <tuple>

#include "routes.h"

namespace ep::deep_ep {
namespace {

using SizesTuple = std::tuple<int, int, int, int, int, int, int>;
using IdsTuple = std::tuple<Address, bool>;
using ScalesTuple = std::tuple<Address, int64_t, int64_t>;

Sizes sizes_of(const SizesTuple& sizes) {
  return std::apply([](auto... size) { return Sizes{size...}; }, sizes);
}

Ids ids_of(const IdsTuple& ids) { return {at<void>(std::get<0>(ids)), std::get<1>(ids)}; }

Scales scales_of(const ScalesTuple& scales) {
  const auto [data, row_stride, column_stride] = scales;
  return {at<int>(data), row_stride, column_stride};
}

void count_routes(SizesTuple sizes, IdsTuple ids, Address counts, Address in_rank, int device,
                  Address stream) {
  launch(CountArgs{sizes_of(sizes), ids_of(ids), at<int>(counts), at<bool>(in_rank)}, device,
         stream);
}

void pack_routes(SizesTuple sizes, IdsTuple ids, Address weights, ScalesTuple scales,
                 IdsTuple firsts, Address words, Address tally, int device, Address stream) {
  launch(PackArgs{sizes_of(sizes), ids_of(ids), at<float>(weights), scales_of(scales),
                  ids_of(firsts), at<int>(words), at<int>(tally)},
         device, stream);
}

void unpack_routes(SizesTuple sizes, Address words, Address end, IdsTuple ids, Address weights,
                   ScalesTuple scales, Address tally, int alignment, Address totals, int device,
                   Address stream) {
  launch(UnpackArgs{sizes_of(sizes), at<int>(words), at<int>(end), ids_of(ids), at<float>(weights),
                    scales_of(scales), at<int>(tally), alignment, at<int>(totals)},
         device, stream);
}

void sum_over_ranks(int num_local_experts, int num_ranks, int rank, Address counts,
                    Address rank_prefix, Address totals, int device, Address stream) {
  launch(SumArgs{num_local_experts, num_ranks, rank, at<int>(counts), at<int>(rank_prefix),
                 at<int>(totals)},
         device, stream);
}

void find_ends(int num_local_experts, Address counts, Address offsets, Address ends, Address totals,
               int device, Address stream) {
  launch(EndsArgs{num_local_experts, at<int64_t>(counts), at<int>(offsets), at<int>(ends),
                  at<int>(totals)},
         device, stream);
}

}  // namespace

void bind(pybind11::module_& module) {
  const pybind11::call_guard<pybind11::gil_scoped_release> without_gil;
  module.def("count_routes", count_routes, without_gil);
  module.def("pack_routes", pack_routes, without_gil);
  module.def("unpack_routes", unpack_routes, without_gil);
  module.def("sum_over_ranks", sum_over_ranks, without_gil);
  module.def("find_ends", find_ends, without_gil);
}

}  // namespace ep::deep_ep
