#include "kernels/sparse_attention/gpu/compressor.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "kernels/device/gpu/gpu_device.h"
#include "kernels/quant/half.h"
#include "kernels/sparse_attention/gpu/ranking.h"

namespace tessera::gpu {
namespace {

template <class T>
Buffer uploaded(Device& device, const std::vector<T>& values) {
  Buffer memory = device.allocate(values.size() * sizeof(T));
  device.upload(memory.get(), values.data(), values.size() * sizeof(T));
  return memory;
}

}  // namespace

template <>
void execute(GpuDevice& device, const RopeTableOp& op) {
  const auto& [frequencies, batch, cos_sin] = op;
  fill_rope_table(device.stream(), frequencies, own(batch), cos_sin);
}

template <>
void execute(GpuDevice& device, const CacheKeysOp& op) {
  const auto& [inputs, batch] = op;
  cache_keys(device.stream(), inputs, own(batch));
}

template <>
void execute(GpuDevice& device, const RopeQueriesOp& op) {
  rotate_queries(device.stream(), op.inputs);
}

template <>
void execute(GpuDevice& device, const SelectRowsOp& op) {
  const auto& [indexer, batch, rows, counts] = op;
  const CompressorKernels* kernels = device.kernels().compressor;
  choose_rows(device.stream(), kernels != nullptr ? kernels->score : score_scalar,
              {own(batch), HalfRows::of(indexer.queries), indexer.weights, indexer.cache,
               Scores{.ratio = indexer.ratio, .top = indexer.top}},
              rows, counts);
}

// Small integers make every score exact, so the choices must be the same.
void test_indexer(GpuDevice& device, const KernelSet& kernels) {
  constexpr int kRatio = 4, kPages = 40, kTop = 300, kTokens = 9;
  constexpr int kLength = kPages * kPageTokens;
  constexpr int kCols = kMaxIndexHeads * kIndexHeadSize;
  std::vector<float> values(size_t{kPages} * page_rows(kRatio) * kIndexHeadSize);
  std::minstd_rand random;
  for (float& value : values) value = static_cast<float>(random() % 5) - 2;
  std::vector<uint16_t> halves(values.size());
  std::transform(values.rbegin(), values.rend(), halves.begin(), float_to_f16);
  std::vector<int32_t> pages(kPages);
  std::iota(pages.rbegin(), pages.rend(), 0);

  const Buffer floats = uploaded(device, values);
  const Buffer keys = uploaded(device, halves);
  const Buffer queries = device.allocate(device.activation_bytes(kTokens, kCols));
  const Buffer results = device.allocate(sizeof(int32_t) * kTokens * (kTop + 1));
  const auto batch = device.create_batch({1, 1, kIndexHeadSize}, {kTokens, 1, kLength, kTokens});
  for (const Phase phase : {Phase::kDecode, Phase::kPrefill}) {
    const int tokens = phase == Phase::kDecode ? 2 : kTokens;
    const BatchSpan span{kLength - tokens, tokens, pages};
    device.set_phase(phase);
    batch->assign({&span, 1});
    const Tensor x{static_cast<float*>(floats.get()), tokens, kCols};
    const Indexer indexer{
        {queries.get(), tokens, kCols}, columns(x, 1, kMaxIndexHeads), {keys.get()}, kRatio, kTop};
    device.run(ToActivationsOp{x, indexer.queries});
    const auto choice = [&](const KernelSet& set) {
      auto* counts = static_cast<int32_t*>(results.get());
      std::vector<int32_t> rows(static_cast<size_t>(tokens) * kTop);
      device.use(set);
      device.run(SelectRowsOp{indexer, *batch, counts + kTokens, counts});
      device.download(rows.data(), counts + kTokens, rows.size() * sizeof(int32_t));
      device.synchronize();
      return rows;
    };
    // The kernels under test go first, so that they cannot profit from what the portable ones left
    // in scratch.
    const std::vector<int32_t> under_test = choice(kernels);
    const std::vector<int32_t> expected = choice(KernelSet{});
    device.set_phase(Phase::kPrefill);
    if (under_test != expected)
      throw std::runtime_error(fmt::format("{} tokens chose the wrong rows", tokens));
  }
}

}  // namespace tessera::gpu
