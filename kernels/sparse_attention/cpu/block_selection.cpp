// Flash-Next's block selection on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/device/cpu/cpu_device.h"
#include "kernels/sparse_attention/block_keys.h"
#include "kernels/speculative/draft_log.h"

namespace tessera::cpu {
namespace {

constexpr float kHalfMax = 65504;

using Head = std::array<float, kPooledKeySize>;

void apply_rope(const BlockIndexer& indexer, RopeIndex index, Head& head) {
  for (int i = 0; i < indexer.rotated / 2; ++i) {
    const ColumnPair pair = column_pair(i, indexer.rotated);
    const float angle =
        static_cast<float>(rope_position(indexer, index, i)) * indexer.frequencies[i];
    const float cos = indexer.rope_gain * std::cos(angle);
    const float sin = indexer.rope_gain * std::sin(angle);
    const float a = head[pair.first];
    const float b = head[pair.second];
    head[pair.first] = a * cos - b * sin;
    head[pair.second] = a * sin + b * cos;
  }
}

class CpuBlocks {
 public:
  explicit CpuBlocks(CpuDevice& device)
      : device_(device), context_(device.context()), kernels_(device.kernels()) {}

  void run(const PoolKeysOp& op) {
    const auto& [indexer, raw_keys, batch, state, pooled] = op;
    const std::span<const PlacedSpan> spans = own(batch).spans();
    context_.pool.run(static_cast<int>(spans.size()), [&](int task, int /*thread*/) {
      const PlacedSpan& span = spans[task];
      const CompressedRows keys(pooled, indexer.ratio, kPooledKeySize, span.pages.data());
      for (int token = 0; token < span.tokens; ++token) {
        const int position = span.position + token;
        auto& open =
            *static_cast<OpenBlock*>(state_to_update(state, span, token, sizeof(OpenBlock)));
        const std::span sum(open.sum, indexer.size);
        if (position % indexer.ratio == 0) {
          std::ranges::fill(sum, 0.0F);
          open.start = QueryTile{.position = position, .span = &span}.rope();
        }
        std::transform(sum.begin(), sum.end(), raw_keys.row(span.row + token), sum.begin(),
                       std::plus{});
        if ((position + 1) % indexer.ratio == 0)
          store_key(indexer, sum, open.start, keys[position / indexer.ratio]);
      }
    });
  }

  void run(const SelectBlocksOp& op) {
    const auto& [indexer, raw_queries, batch, pooled, cache, memory, selected] = op;
    const std::span<const QueryTile> rows = own(batch).rows();
    const int tokens = raw_queries.rows;
    const SelectionWorkspace workspace(indexer, tokens, memory);
    context_.pool.run(tokens, [&](int row, int /*thread*/) {
      Head* query =
          static_cast<Head*>(workspace.queries) + static_cast<size_t>(row) * indexer.heads;
      for (int col = 0; col < indexer.heads * indexer.size; col += indexer.size)
        *query++ =
            finished(indexer, raw_queries.row(row) + col, indexer.query_norm, rows[row].rope());
    });
    device_.run(
        SelectRowsOp{{.queries = {workspace.queries, tokens, indexer.heads * kPooledKeySize},
                      .weights = {ones_.data(), tokens, indexer.heads, 0},
                      .cache = pooled,
                      .ratio = indexer.ratio,
                      .top = indexer.top},
                     batch,
                     workspace.blocks,
                     workspace.block_counts});
    run(ListKeysOp{{workspace.blocks, workspace.block_counts, tokens, indexer.top, indexer.ratio},
                   batch,
                   workspace.rows,
                   workspace.counts});
    selected = {cache, 1, workspace.rows, workspace.counts, indexer.capacity()};
  }

  void run(const ListKeysOp& op) {
    const auto& [chosen, batch, rows, counts] = op;
    context_.ran("prepare/scalar");
    context_.pool.run(chosen.tokens, [&](int task, int thread) {
      const size_t token = task;
      const int length = own(batch).rows()[token].end();
      const int whole = length / chosen.ratio;
      const int entries = chosen.counts != nullptr ? chosen.counts[token] : chosen.width;
      std::vector<bool>& taken = taken_[thread];
      taken.assign(whole, false);
      int32_t* list = rows + token * chosen.capacity();
      int count = 0;
      const auto add = [&](int first, int tokens) {
        std::iota(list + count, list + count + tokens, first);
        count += tokens;
      };
      for (int i = 0; i < std::min(entries, chosen.width); ++i) {
        const int block = chosen.blocks[token * chosen.width + i];
        if (block < 0 || block >= whole || taken[block]) continue;
        taken[block] = true;
        add(block * chosen.ratio, chosen.ratio);
      }
      add(whole * chosen.ratio, length % chosen.ratio);
      counts[token] = count;
    });
  }

 private:
  // A head after padding, RMSNorm and RoPE.
  Head finished(const BlockIndexer& indexer, const float* raw, Norm norm, RopeIndex index) const {
    Head head{};
    const std::span<float> used(head.data(), indexer.size);
    std::copy_n(raw, used.size(), used.begin());
    if (norm.weight != nullptr) kernels_.normalise(used, norm, head.data());
    apply_rope(indexer, index, head);
    return head;
  }

  void store_key(const BlockIndexer& indexer, std::span<const float> sum, RopeIndex start,
                 uint16_t* out) const {
    Head key{};
    std::ranges::transform(sum, key.begin(),
                           [&](float value) { return value / static_cast<float>(indexer.ratio); });
    key = finished(indexer, key.data(), indexer.key_norm, start);
    for (float& value : key) value = std::clamp(value, -kHalfMax, kHalfMax);
    kernels_.to_f16(key, out);
  }

  Device& device_;
  Context& context_;
  const KernelSet& kernels_;
  std::vector<float> ones_ = std::vector<float>(kMaxIndexHeads, 1);
  std::vector<std::vector<bool>> taken_ = std::vector<std::vector<bool>>(context_.pool.threads());
};

}  // namespace

template <>
void execute(CpuDevice& device, const PoolKeysOp& op) {
  device.state<CpuBlocks>().run(op);
}

template <>
void execute(CpuDevice& device, const SelectBlocksOp& op) {
  device.state<CpuBlocks>().run(op);
}

template <>
void execute(CpuDevice& device, const ListKeysOp& op) {
  device.state<CpuBlocks>().run(op);
}

}  // namespace tessera::cpu
