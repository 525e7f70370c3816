// The portable product, which every faster one must agree with.
#include "kernels/gemm/gpu/gemm_strip.cuh"
#include "kernels/moe/gpu/expert_kernels.h"

namespace tessera::gpu {
namespace {

template <int kTokens>
void multiply(Queue& queue, const Product& product, const Grouping& groups,
              const Segment& segment) {
  with_tile(segment.layout, [&](auto tag) {
    queue.launch(float_strip_kernel<typename decltype(tag)::Type, kTokens>,
                 strip_grid<kTokens>(product.x, segment, groups), product.x, segment, product.out,
                 groups);
  });
}

}  // namespace

void grouped_scalar(Queue& queue, const Product& product, const Grouping& groups) {
  queue.note("linear/scalar");
  normalise_source(queue, product);
  for (const Segment& segment : product.segments)
    (product.x.rows == 1 && groups.bundles == nullptr
         ? multiply<1>
         : multiply<kScalarTokens>)(queue, product, groups, segment);
}

void linear_scalar(Queue& queue, const Product& product) { grouped_scalar(queue, product, {}); }

}  // namespace tessera::gpu
