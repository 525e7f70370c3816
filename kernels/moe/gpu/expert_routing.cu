// The small kernels around a grouped GEMM: choosing experts, sorting pairs, adding them up.
#include "kernels/moe/gpu/expert_choice.cuh"

namespace tessera::gpu {
namespace {

constexpr int kChoiceWarps = 4;
constexpr int kSortThreads = 1024;
constexpr int kSortWarps = kSortThreads / kWarp;
constexpr int kExpertTileStep = 16;  // Matrix units take tokens in multiples of this.
constexpr int kAddThreads = 128;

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

// Thread e cuts expert e's places into equal expert tiles. With the largest first, blocks that take
// tiles round-robin end at about the same time.
GPU_INLINE void write_expert_tiles(const SortedPairs& sorted, int first, int count) {
  __shared__ int of_width[kWarp];
  if (threadIdx.x < kWarp) of_width[threadIdx.x] = 0;
  __syncthreads();
  const int even = max(ceil_div(count, max(ceil_div(count, sorted.expert_tile_tokens), 1)), 1);
  const int size = min(round_up(even, kExpertTileStep), sorted.expert_tile_tokens);
  const int expert_tiles = ceil_div(count, size);
  const int width = size / kExpertTileStep;
  int index = count > 0 ? atomicAdd(of_width + width, expert_tiles) : 0;
  __syncthreads();
  int all = 0;
  for (int other = 0; other <= sorted.expert_tile_tokens / kExpertTileStep; ++other) {
    all += of_width[other];
    if (other > width) index += of_width[other];
  }
  for (int i = 0; i < expert_tiles; ++i)
    sorted.expert_tiles[index + i] = {static_cast<int>(threadIdx.x), first + i * size,
                                      first + min((i + 1) * size, count)};
  for (int i = all + threadIdx.x; i < sorted.expert_tile_count; i += kSortThreads)
    sorted.expert_tiles[i] = {};
}

// A counting sort. Every block counts all pairs, and then places one for each of its threads.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(Routing routing, const float* input_scales, SortedPairs sorted) {
  __shared__ int earlier[kSortThreads];
  __shared__ int later[kSortThreads];
  const Routes& routes = routing.routes;
  earlier[threadIdx.x] = later[threadIdx.x] = 0;
  begin_kernel();
  if (routing.logits != nullptr && warp_id() < routes.rows) Chooser(routing, warp_id()).route();
  __syncthreads();

  const int pairs = routes.rows * routes.top_k;
  const int first_pair = blockIdx.x * kSortThreads;
  const int pair = min(first_pair + static_cast<int>(threadIdx.x), pairs - 1);
  const int expert = routes.experts[pair];
  const float row_scale = input_scales[pair / routes.top_k];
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
    sorted.sources[place] = pair / routes.top_k;
    sorted.row_scales[place] = row_scale;
  }
  // Pairs whose expert is on another device have the last places, and no expert tile.
  if (blockIdx.x == 0) write_expert_tiles(sorted, first, threadIdx.x == kMaxExperts ? 0 : count);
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
#pragma unroll 8
  for (int slot = 0; slot < routes.top_k; ++slot) {
    const size_t place = places[row * routes.top_k + slot];
    const float weight = routes.weights[row * routes.top_k + slot];
    const bool held = routes.experts[row * routes.top_k + slot] != kMaxExperts;
    const auto stored = load<float4>(results + place * out.cols + col);
    const float4 part = held ? stored : float4{0, 0, 0, 0};
    sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y), fmaf(weight, part.z, sum.z),
           fmaf(weight, part.w, sum.w)};
  }
  store(target, float4{before.x + sum.x, before.y + sum.y, before.z + sum.z, before.w + sum.w});
}

}  // namespace

void choose_experts(Stream& stream, const Routing& routing) {
  stream.launch(choose_kernel,
                {dim3(ceil_div(routing.routes.rows, kChoiceWarps)), kChoiceWarps * kWarp}, routing);
}

void sort_pairs(Stream& stream, const Routing& routing, const float* input_scales,
                const SortedPairs& sorted) {
  static_assert(kMaxExperts < kSortThreads && kMaxTopK <= kWarp);
  const Routes& routes = routing.routes;
  // A lone block has a warp for each of a few rows, and routes them itself.
  const bool routed_apart = routing.logits != nullptr && routes.rows > kSortWarps;
  if (routed_apart) choose_experts(stream, routing);
  stream.launch(sort_kernel,
                {dim3(ceil_div(routes.rows * routes.top_k, kSortThreads)), kSortThreads},
                routed_apart ? Routing{routes} : routing, input_scales, sorted);
}

void add_up_pairs(Stream& stream, const float* results, const int32_t* places, Routes routes,
                  Tensor out, Write write) {
  stream.launch(add_up_kernel, {dim3(out.rows, ceil_div(out.cols, 4 * kAddThreads)), kAddThreads},
                results, places, routes, out, write);
}

}  // namespace tessera::gpu
