#include "../bindings.h"

#include "cast.h"
#include "gemm.h"

namespace ep::experts {
namespace {

using GemmFields =
    std::tuple<Address, Address, Address, Address, Address, Address, int, int, int, int, int,
               Address, Address, Address, Address, Address, bool, int, bool, int, Address, Address,
               Address, int, Address, Address, int, float, int>;
using Fp8Fields = std::tuple<Address, Address, Address, Address, Address, Address, Address, int>;
using CastFields = std::tuple<Address, Address, Address, Address, Address, Address, int, int, int>;
using TokenCastFields = std::tuple<Address, Address, Address, int64_t>;
using SampleFields = std::tuple<Address, int64_t, Address, int64_t, Address, Address>;

Problem problem_of(const GemmFields& fields) {
  const auto& [a, row_index, b, out, offsets, counter, num_experts, num_rows, a_columns, width,
               activation, pre, grad_pre, bias, weights, shares, accumulates, longest, is_wide,
               first_segment, table, thin_a, thin_b, rank, landed, finished, num_yielding,
               yields_from, max_delay_ns] = fields;
  return {at<void>(a),
          at<int>(row_index),
          at<void>(b),
          at<void>(out),
          at<int>(offsets),
          at<uint32_t>(counter),
          num_experts,
          num_rows,
          a_columns,
          width,
          static_cast<Activation>(activation),
          at<void>(pre),
          at<void>(grad_pre),
          at<void>(bias),
          at<float>(weights),
          at<float>(shares),
          accumulates,
          longest,
          is_wide,
          first_segment,
          at<int64_t>(table),
          at<void>(thin_a),
          at<void>(thin_b),
          rank,
          at<uint32_t>(landed),
          at<uint32_t>(finished),
          num_yielding,
          yields_from,
          max_delay_ns};
}

Fp8Operands fp8_operands_of(const Fp8Fields& fields) {
  const auto& [a_scales, b_scales, out_scales, hidden, hidden_scales, grad_pre, grad_pre_scales,
               part_width] = fields;
  return {at<float>(a_scales),
          at<float>(b_scales),
          at<float>(out_scales),
          {at<void>(hidden), at<float>(hidden_scales)},
          {at<void>(grad_pre), at<float>(grad_pre_scales)},
          part_width};
}

void start_gemm(int gemm, bool is_half, const GemmFields& problem, int num_sms, int cluster_size,
                int device, Address stream) {
  launch_gemm(static_cast<Gemm>(gemm), is_half, problem_of(problem), num_sms, cluster_size, device,
              stream);
}

void start_fp8_gemm(int gemm, const GemmFields& problem, const Fp8Fields& fp8, int num_sms,
                    int cluster_size, int device, Address stream) {
  launch_fp8_gemm(static_cast<Gemm>(gemm), problem_of(problem), fp8_operands_of(fp8), num_sms,
                  cluster_size, device, stream);
}

void cast_matrices(const CastFields& fields, int device, Address stream) {
  const auto& [source, table, values, scales, transposed_values, transposed_scales, num_experts,
               rows, columns] = fields;
  launch_cast(
      {at<void>(source), at<int64_t>(table), at<void>(values), at<float>(scales),
       at<void>(transposed_values), at<float>(transposed_scales), num_experts, rows, columns},
      device, stream);
}

void cast_tokens(const TokenCastFields& fields, int device, Address stream) {
  const auto& [source, values, scales, num_blocks] = fields;
  launch_token_cast({at<void>(source), at<void>(values), at<float>(scales), num_blocks}, device,
                    stream);
}

void sample_weights(const SampleFields& fields, int device, Address stream) {
  const auto& [up, up_words, down, down_words, sample, has_changed] = fields;
  launch_sample({at<uint32_t>(up), up_words, at<uint32_t>(down), down_words, at<uint32_t>(sample),
                 at<int>(has_changed)},
                device, stream);
}

}  // namespace

void bind(pybind11::module_& module) {
  module.def("load_gemms", load_gemms, WithoutGil());
  module.def("launch_gemm", start_gemm, WithoutGil());
  module.def("launch_fp8_gemm", start_fp8_gemm, WithoutGil());
  module.def("cast_matrices", cast_matrices, WithoutGil());
  module.def("cast_tokens", cast_tokens, WithoutGil());
  module.def("sample_weights", sample_weights, WithoutGil());
}

}  // namespace ep::experts
