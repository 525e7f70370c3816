#include "tests/kernels/gpu/probes.h"

#include "kernels/attention/gpu/attention_tiled.cuh"
#ifndef TESSERA_HIP
#include "kernels/arch/cuda/mma.cuh"
#endif
#if defined(TESSERA_HIP) || defined(TESSERA_TEST_KERNELS)
#include "kernels/arch/hip/wmma.cuh"
#endif

namespace tessera::test {
namespace {

using namespace gpu;

template <class T>
GPU_INLINE Sums<T> addends() {
  Sums<T> sums;
  for (T& sum : sums.at) sum = Probe::kAddend;
  return sums;
}

template <class MmaTraits>
__global__ void __launch_bounds__(kWarp) probe_kernel(Probe* probe) {
  using Tile = SharedTile<Probe::kRowBytes>;
  const auto tile = [](int input) {
    return Tile{dynamic_shared() + input * Probe::kRows * Probe::kRowBytes};
  };
  for (int input = 0; input < Probe::kInputs; ++input)
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk)
      store(tile(input).at(lane_id(), chunk),
            load<uint4>(probe->inputs[input][lane_id()] + chunk * kChunkBytes));
  __syncthreads();

  constexpr int kRow = Probe::kFirstRow;
  constexpr int kChunk = Probe::kFirstChunk;
  const auto left = MmaTraits::load_left(tile(Probe::kLeftHalves), kRow, kChunk);
  const auto right = MmaTraits::load_right(tile(Probe::kRightHalves), kRow, kChunk);
  const auto columns = MmaTraits::load_right_transposed(tile(Probe::kRightHalves), kRow, kChunk);
  const auto left_bytes = MmaTraits::load_left(tile(Probe::kLeftBytes), kRow, kChunk);
  const auto right_bytes = MmaTraits::load_right(tile(Probe::kRightBytes), kRow, kChunk);

  Sums<float> halves = addends<float>(), transposed = halves, chained = {};
  Sums<int> bytes = addends<int>(), first = bytes, second = bytes;
  MmaTraits::multiply(halves, left, right);
  MmaTraits::multiply(transposed, left, columns);
  MmaTraits::multiply(chained, MmaTraits::left_from(halves), columns);
  MmaTraits::multiply_bytes(bytes, left_bytes, right_bytes);
  MmaTraits::multiply_chunk(first, left_bytes, right_bytes, 0);
  MmaTraits::multiply_chunk(second, left_bytes, right_bytes, 1);
  float totals[MmaTraits::kLaneRows] = {};
  for (int e = 0; e < kLaneSums; ++e) totals[MmaTraits::row_slot(e)] += halves.at[e];
  for (float& total : totals) total = MmaTraits::reduce_row(total, Sum{});

  for (int e = 0; e < kLaneSums; ++e) {
    const auto put = [&](Probe::Result result, float value) {
      probe->results[result][MmaTraits::row(e)][MmaTraits::col(e)] = value;
    };
    put(Probe::kHalves, halves.at[e]);
    put(Probe::kTransposed, transposed.at[e]);
    put(Probe::kChained, chained.at[e]);
    put(Probe::kBytes, bytes.at[e]);
    put(Probe::kFirstChunkBytes, first.at[e]);
    put(Probe::kSecondChunkBytes, second.at[e]);
    put(Probe::kRowTotals, totals[MmaTraits::row_slot(e)]);
  }
}

template <class Tile>
struct TwoRowsSwapped : Tile {
  GPU_INLINE uint8_t* at(int row, int chunk) const {
    return Tile::at(row % 16 >= 14 ? row ^ 1 : row, chunk);
  }
};

template <class MmaTraits>
struct WrongLanes : MmaTraits {
  template <class Tile>
  GPU_INLINE static typename MmaTraits::Fragment load_right(Tile tile, int row, int chunk) {
    return MmaTraits::load_right(TwoRowsSwapped<Tile>{tile}, row, chunk);
  }
};

template <class MmaTraits>
void run_probe(Stream& stream, Probe* probe) {
  stream.launch(probe_kernel<MmaTraits>, {dim3(1), kWarp, sizeof(probe->inputs)}, probe);
}

template <class MmaTraits>
TestedMma tested(const char* set) {
  return {set, run_probe<MmaTraits>, attend_tiled<WrongLanes<MmaTraits>, false>,
          attend_tiled<WrongLanes<MmaTraits>, true>};
}

}  // namespace

std::vector<TestedMma> tested_mmas() {
  return {
#ifndef TESSERA_HIP
      tested<Mma>("ampere"),
#endif
#if defined(TESSERA_HIP) || defined(TESSERA_TEST_KERNELS)
      tested<Rdna3>("rdna3"),
      tested<Rdna4>("rdna4"),
#endif
  };
}

}  // namespace tessera::test
