// The small kernels around a grouped product: scoring and choosing experts, sorting pairs, adding
// them up.
#include "kernels/gpu/expert_choice.cuh"
#include "kernels/gpu/staged_row.cuh"
#include "kernels/gpu/tiles.cuh"

namespace tessera::gpu {
namespace {

constexpr int kScoreThreads = 256;
constexpr int kChoiceWarps = 4;
constexpr int kSortThreads = 1024;
constexpr int kSortWarps = kSortThreads / kWarp;
constexpr int kBundleStep = 16;  // Matrix units take tokens in multiples of this.
constexpr int kAddThreads = 256;

// One block for each pair of rows, and four threads for each step. The weights of a row of up to
// 4,096 are in registers before the input is ready.
__global__ void __launch_bounds__(kScoreThreads)
    score_kernel(Normed source, HalfRows x, Segment router, float* logits) {
  constexpr int kHeld = 4;
  const int row = 2 * blockIdx.x;
  const int lane = row % kTileRows * 2 + threadIdx.x % 4;
  const int steps = router.col_tiles * kTileSteps;
  const auto step = [](int i) { return static_cast<int>(i * kScoreThreads + threadIdx.x) / 4; };
  const auto weights = [&](int i) {
    const auto* strip = reinterpret_cast<const Words<4>*>(router.strip(row / kTileRows));
    return strip[min(step(i), steps - 1) * kWarp + lane];
  };
  Words<4> held[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = weights(i);
  start_next_kernel();
  const float unit = StagedRow(source, x, 0).finish();

  float sums[2] = {};
  const auto add = [&](int i, const Words<4>& w) {
    const uint16_t* values = StagedRow::values() + step(i) * kStepCols + quad_column(lane, 0);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float2 value = unpack_halves(load<uint32_t>(values + n / 2 * 8));
      const float2 weight = unpack_halves(w.at[n]);
      sums[n % 2] += value.x * weight.x + value.y * weight.y;
    }
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    if (step(i) < steps) add(i, held[i]);
  for (int i = kHeld; step(i) < steps; ++i) add(i, weights(i));

  __shared__ float of_warp[kScoreThreads / kWarp][2];
  const float even = warp_reduce(sums[0], Sum{});
  const float odd = warp_reduce(sums[1], Sum{});
  if (lane_id() < 2) of_warp[warp_id()][lane_id()] = lane_id() == 0 ? even : odd;
  __syncthreads();
  if (threadIdx.x >= 2 || row + threadIdx.x >= router.rows) return;
  float total = 0;
  for (const auto& share : of_warp) total += share[threadIdx.x];
  logits[row + threadIdx.x] = total * unit;
}

__global__ void __launch_bounds__(kChoiceWarps* kWarp) choose_kernel(Routing routing) {
  begin_kernel();
  const int row = blockIdx.x * kChoiceWarps + warp_id();
  if (row < routing.routes.rows) Chooser(routing, row).route();
}

// Adds pairs [first, end) to their experts' counts.
GPU_INLINE void count_pairs(const int32_t* experts, int first, int end, int* counts) {
  constexpr int kBatch = 8;
  for (int pair = first + threadIdx.x; pair < end; pair += kBatch * kSortThreads) {
    int own[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) own[i] = experts[min(pair + i * kSortThreads, end - 1)];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (pair + i * kSortThreads < end) atomicAdd(counts + own[i], 1);
  }
}

// The sum of the values of all earlier threads.
GPU_INLINE int sum_before(int value) {
  __shared__ int of_warp[kSortWarps];
  int before = 0;
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) {
    const int other = shuffle_xor(value, mask);
    if ((lane_id() & mask) != 0) before += other;
    value += other;
  }
  if (lane_id() == 0) of_warp[warp_id()] = value;
  __syncthreads();
  return before + warp_reduce(lane_id() < warp_id() ? of_warp[lane_id()] : 0, Sum{});
}

// Thread e cuts expert e's places into equal bundles. With the widest first, blocks that take
// bundles in turn end at about the same time.
GPU_INLINE void write_bundles(const SortedPairs& sorted, int first, int count) {
  __shared__ int of_width[kWarp];
  if (threadIdx.x < kWarp) of_width[threadIdx.x] = 0;
  __syncthreads();
  const int even = max(ceil_div(count, max(ceil_div(count, sorted.bundle_tokens), 1)), 1);
  const int size = min(round_up(even, kBundleStep), sorted.bundle_tokens);
  const int bundles = ceil_div(count, size);
  const int width = size / kBundleStep;
  int index = count > 0 ? atomicAdd(of_width + width, bundles) : 0;
  __syncthreads();
  int all = 0;
  for (int other = 0; other <= sorted.bundle_tokens / kBundleStep; ++other) {
    all += of_width[other];
    if (other > width) index += of_width[other];
  }
  for (int i = 0; i < bundles; ++i)
    sorted.bundles[index + i] = {static_cast<int>(threadIdx.x), first + i * size,
                                 first + min((i + 1) * size, count)};
  for (int i = all + threadIdx.x; i < sorted.bundle_count; i += kSortThreads)
    sorted.bundles[i] = {};
}

// A counting sort. Every block counts all pairs, and then places one for each of its threads.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(Routing routing, const float* row_units, SortedPairs sorted) {
  __shared__ int earlier[kSortThreads];
  __shared__ int later[kSortThreads];
  const Routes& routes = routing.routes;
  earlier[threadIdx.x] = later[threadIdx.x] = 0;
  begin_kernel();
  if (routing.logits != nullptr && warp_id() < routes.rows) Chooser(routing, warp_id()).route();
  __syncthreads();

  const int pairs = routes.rows * routes.used;
  const int first_pair = blockIdx.x * kSortThreads;
  const int pair = min(first_pair + static_cast<int>(threadIdx.x), pairs - 1);
  const int expert = routes.experts[pair];
  const float unit = row_units[pair / routes.used];
  count_pairs(routes.experts, 0, first_pair, earlier);
  count_pairs(routes.experts, first_pair, pairs, later);
  __syncthreads();
  const int count = earlier[threadIdx.x] + later[threadIdx.x];
  const int first = sum_before(count);
  earlier[threadIdx.x] += first;
  __syncthreads();

  if (first_pair + threadIdx.x < pairs) {
    const int place = atomicAdd(earlier + expert, 1);
    sorted.places[pair] = place;
    sorted.sources[place] = pair / routes.used;
    sorted.units[place] = unit;
  }
  // Pairs whose expert is on another device have the last places, and no bundle.
  if (blockIdx.x == 0) write_bundles(sorted, first, threadIdx.x == kMostExperts ? 0 : count);
}

__global__ void __launch_bounds__(kAddThreads)
    add_up_kernel(const float* results, const int32_t* places, Routes routes, Tensor out,
                  Write write) {
  begin_kernel();
  const size_t row = blockIdx.x;
  const int col = 4 * (blockIdx.y * kAddThreads + threadIdx.x);
  if (col >= out.cols) return;
  float* target = out.data + row * out.cols + col;
  const float4 before = write == Write::kAdd ? load<float4>(target) : float4{0, 0, 0, 0};
  float4 sum{0, 0, 0, 0};
#pragma unroll 4
  for (int slot = 0; slot < routes.used; ++slot) {
    const size_t place = places[row * routes.used + slot];
    const float weight = routes.weights[row * routes.used + slot];
    const bool held = routes.experts[row * routes.used + slot] != kMostExperts;
    const auto stored = load<float4>(results + place * out.cols + col);
    const float4 part = held ? stored : float4{0, 0, 0, 0};
    sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
           fmaf(weight, part.w, sum.w)};
  }
  store(target, float4{before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w});
}

}  // namespace

void score_one_row(Queue& queue, const Normed& source, const HalfRows& x, const Segment& router,
                   float* logits) {
  queue.launch(score_kernel, {dim3(ceil_div(router.rows, 2)), kScoreThreads, 2 * x.stride}, source,
               x, router, logits);
}

void choose_experts(Queue& queue, const Routing& routing) {
  queue.launch(choose_kernel,
               {dim3(ceil_div(routing.routes.rows, kChoiceWarps)), kChoiceWarps * kWarp}, routing);
}

void sort_pairs(Queue& queue, const Routing& routing, const float* row_units,
                const SortedPairs& sorted) {
  static_assert(kMostExperts < kSortThreads && kMostUsedExperts <= kWarp);
  const Routes& routes = routing.routes;
  // A lone block has a warp for each of a few rows, and routes them itself.
  const bool routed_apart = routing.logits != nullptr && routes.rows > kSortWarps;
  if (routed_apart) choose_experts(queue, routing);
  queue.launch(sort_kernel, {dim3(ceil_div(routes.rows * routes.used, kSortThreads)), kSortThreads},
               routed_apart ? Routing{routes} : routing, row_units, sorted);
}

void add_up_pairs(Queue& queue, const float* results, const int32_t* places, Routes routes,
                  Tensor out, Write write) {
  queue.launch(add_up_kernel, {dim3(out.rows, ceil_div(out.cols, 4 * kAddThreads)), kAddThreads},
               results, places, routes, out, write);
}

}  // namespace tessera::gpu
