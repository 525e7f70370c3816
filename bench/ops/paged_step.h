// The base of benchmarks that need a batch on shuffled pages.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "bench/ops/op_bench.h"

namespace tessera::op_bench {

// A step that adds `tokens` to each sequence, after `depth`. One token each is decode.
class PagedStep {
 protected:
  PagedStep(OpBench& bench, Device& device, HeadShape shape, int context, int sequences, int tokens,
            int depth)
      : bench_(bench),
        device_(device),
        rows_(sequences * tokens),
        tokens_(tokens),
        depth_(depth),
        name_(fmt::format("{} x {} after {}", sequences, tokens, depth)),
        pages_(static_cast<size_t>(sequences) * pages_for(depth + tokens)),
        batch_(device_.create_batch(shape, {rows_, sequences, context})) {
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, bench.random());
    std::vector<BatchSpan> spans(sequences);
    const size_t each = pages_.size() / sequences;
    for (int i = 0; i < sequences; ++i) {
      const auto pages = std::span(pages_).subspan(i * each, each);
      spans[i] = {depth, tokens, pages, pages, i};
    }
    device_.reserve(rows_);
    device_.set_phase(tokens == 1 ? Phase::kDecode : Phase::kPrefill);
    batch_->assign(spans);
  }

  // Zeros, which last as long as the step.
  void* memory(size_t bytes) {
    void* start = buffers_.emplace_back(device_.allocate(bytes)).get();
    device_.zero(start, bytes);
    return start;
  }
  Activations activations(int cols) {
    return {memory(device_.activation_bytes(rows_, cols)), rows_, cols};
  }

  OpBench& bench_;
  Device& device_;
  int rows_, tokens_, depth_;
  std::string name_;
  std::vector<int32_t> pages_;
  std::unique_ptr<Batch> batch_;
  std::vector<Buffer> buffers_;
};

}  // namespace tessera::op_bench
