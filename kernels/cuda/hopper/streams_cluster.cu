// A hyper-connection mix of many tokens on Hopper, in one pass over the streams.
//
// Shapes    streams [token, 4, 4096] f32; projection [24, 4, 4096] f32
// Work      A cluster of eight blocks holds all of the projection's weights in shared memory, and
//           takes 16 tokens at a time. The new streams stay in registers while its warps exchange
//           their sums: once for the gates that weigh the streams, and once for the norm.
// Numerics  f32 throughout; slices are summed in a fixed order.
// Roofline  152 KB a token, against the portable kernels' 216: 0.05 us at 3 TB/s.
#include <algorithm>

#include "kernels/cuda/hopper/cluster.cuh"
#include "kernels/gpu/streams.cuh"

namespace tessera::gpu {
namespace {

constexpr int kBlocks = 8;
constexpr int kBlockSlices = 4;
constexpr int kTeams = 4;  // Each is a warp for every slice, and has tokens of its own.
constexpr int kThreads = kTeams * kBlockSlices * kWarp;
constexpr int kClusterTokens = kTeams * kWarpTokens;
constexpr int kSharedBytes = kBlockSlices * sizeof(SliceWeights);
constexpr int kLeastTokens = 128;
constexpr int kLengths =
    kSquares + 2;  // Among the partial sums: before and after the norm's weights.
static_assert(kBlocks * kBlockSlices == kWarp);

GPU_INLINE float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }

// A lane reads the sums of one slice.
GPU_INLINE void write_normed(const Mix& mix, int slice, int row, float4 weighted) {
  const auto squares = load<float2>(mix.partial(row, lane_id()) + kLengths);
  const float gain = rsqrtf(warp_reduce(squares.x, Sum{}) / mix.width() + mix.norm.eps);
  const float unit = unit_for(gain * sqrtf(warp_reduce(squares.y, Sum{})));
  const float4 h = scaled(__fdividef(gain, unit), weighted);
  store(mix.normed.row(row) + slice_column(slice),
        uint2{pack_halves(h.x, h.y), pack_halves(h.z, h.w)});
  if (slice + lane_id() == 0) mix.normed.units[row] = unit;
}

__global__ void __cluster_dims__(kBlocks) __launch_bounds__(kThreads, 1) mix_kernel(Mix mix) {
  const int team = warp_id() / kBlockSlices;
  const int slice = blockIdx.x * kBlockSlices + warp_id() % kBlockSlices;
  auto& weights = reinterpret_cast<SliceWeights*>(dynamic_shared())[warp_id() % kBlockSlices];
  start_next_kernel();
  stage_weights(mix, slice, team, kTeams, weights);
  __syncthreads();
  await_inputs();

  const int stride = gridDim.y * kClusterTokens;
  for (int round = blockIdx.y * kClusterTokens; round < mix.rows(); round += stride) {
    const int first = round + team * kWarpTokens;
    TokenSlice tokens[kWarpTokens];
    join_tokens<kWarpTokens>(mix, slice, weights, first, first + stride, tokens);
    sync_cluster();

    PreGates pre(mix);
    const auto norm_weights = load<float4>(mix.norm.weight + slice_column(slice));
    float4 weighted[kWarpTokens];
    float2 squares[kWarpTokens];
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      pre.find(mix, min(first + i, mix.rows() - 1), kWarp);
      const float4 h = tokens[i].x.weighed(pre.at);
      weighted[i] = times(h, norm_weights);
      squares[i] = {warp_reduce(add_dot(0, h, h), Sum{}),
                    warp_reduce(add_dot(0, weighted[i], weighted[i]), Sum{})};
    }
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      if (lane_id() == 0 && first + i < mix.rows())
        store(mix.partial(first + i, slice) + kLengths, squares[i]);
    sync_cluster();

#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      if (first + i < mix.rows()) write_normed(mix, slice, first + i, weighted[i]);
  }
}

// A cluster must lie within one group of multiprocessors, so some of those stay idle.
int clusters_at_once() {
  check(cudaFuncSetAttribute(mix_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "configuring a kernel");
  const cudaLaunchConfig_t config{
      .gridDim = dim3(kBlocks), .blockDim = dim3(kThreads), .dynamicSmemBytes = kSharedBytes};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, mix_kernel, &config), "configuring a kernel");
  return clusters;
}

void run_cluster_mix(Queue& queue, const Mix& mix) {
  static const int kClusters = clusters_at_once();
  if (mix.width() != kWarp * Mix::kSliceCols || mix.rows() < kLeastTokens || mix.merges() ||
      mix.norm.weight == nullptr || kClusters == 0)
    return run_mix(queue, mix);
  queue.note("streams/cluster");
  const int clusters = std::min(kClusters, ceil_div(mix.rows(), kClusterTokens));
  queue.launch(mix_kernel, {dim3(kBlocks, clusters), kThreads, kSharedBytes}, mix);
  find_gates(queue, mix);
}

}  // namespace

const StreamKernels kHopperStreams{run_cluster_mix};

}  // namespace tessera::gpu
